import json

import pytest

from xdapo import config as c
from xdapo.data.problems import read_source
from xdapo.errors import InputError

GSM8K = {"question": "Two and two?", "answer": "2 + 2 = <<2+2=4>>4\n#### 4"}
DAPO = {
    "data_source": "math_dapo",
    "prompt": [{"content": "Two and two?", "role": "user"}],
    "reward_model": {"ground_truth": "4", "style": "rule"},
}


@pytest.mark.parametrize("name", ["data.jsonl", "data.parquet"])
@pytest.mark.parametrize("row", [GSM8K, DAPO, {" Problem": "Two and two?", "ANSWER": 4}])
def test_each_shape_reads_the_same_in_each_format(read, row, name):
    [problem] = read([row], name)
    assert (problem.messages, problem.answer) == (
        [{"role": "user", "content": "Two and two?"}],
        "4",
    )
    assert problem.id == read([GSM8K])[0].id
    assert problem.columns == ({"data_source": "math_dapo"} if row is DAPO else {})


USER = [{"role": "user", "content": "Add.\n\n2 2"}]
SHAPES = {
    "SkyRL": (
        {"prompt": USER, "env_class": "gsm8k", "reward_spec": {"ground_truth": 4, "method": "x"}},
        {"env_class": "gsm8k"},
    ),
    "MATH-500": (
        {"problem": "Add.\n\n2 2", "solution": "\\boxed{5}", "answer": "4"},
        {"solution": "\\boxed{5}"},
    ),
    "MATH": ({"problem": "Add.\n\n2 2", "solution": "\\boxed{4}"}, {"solution": "\\boxed{4}"}),
    "AIME": ({"ID": "I-1", "Problem": "Add.\n\n2 2", "Answer": 4}, {"ID": "I-1"}),
    "Alpaca": (
        {"instruction": "Add.", "input": "2 2", "output": "4"},
        {"input": "2 2", "output": "4"},
    ),
    "Alpaca with no input": (
        {"instruction": "Add.\n\n2 2", "input": "", "output": "2 + 2\n#### 4"},
        {"input": "", "output": "2 + 2\n#### 4"},
    ),
    "verl, as pandas writes a table": (
        {"Data Source": "x", "prompt": repr(USER), "reward_model": repr({"ground_truth": "4"})},
        {"data_source": "x"},
    ),
    "verl, flattened": ({"prompt": json.dumps(USER), "reward_model.ground_truth": "4"}, {}),
}


@pytest.mark.parametrize("name", ["data.jsonl", "data.parquet"])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_usual_shapes_need_no_options(read, shape, name):
    row, columns = SHAPES[shape]
    [problem] = read([row], name)
    assert (problem.messages, problem.answer, problem.columns) == (USER, "4", columns)


@pytest.mark.parametrize(
    ("solution", "gold"),
    [
        ("First \\boxed{1}.\nThen $\\boxed{\\frac{1}{\\sqrt{2}}}$.", "\\frac{1}{\\sqrt{2}}"),
        ("So $\\fbox{\\{1, 2\\right.}$", "\\{1, 2\\right."),
        ("It is $\\boxed 9$.", "9"),
        ("It is $\\boxed \\frac{1}{2}$.", "\\frac{1}{2}"),
        ("It is \\(\\boxed\\frac 1 2\\), or $x$.", "\\frac 1 2"),
        ("So \\boxed \\sqrt{2} is the length.", "\\sqrt{2}"),
        ("Add them.\nThe answer is: 12.", "12"),
        ("The answer is that nobody knows it.", "The answer is that nobody knows it."),
        ("An open \\boxed{1", "An open \\boxed{1"),
    ],
)
def test_a_worked_solution_gives_its_result(read, solution, gold):
    assert read([{"problem": "q", "solution": solution}])[0].answer == gold


@pytest.mark.parametrize("ending", ["The answer is 3.", "So $\\boxed{3}$."])
def test_a_worked_solution_in_the_answer_column_gives_its_result(read, ending):
    solution = f"We add all the numbers together and get 3. {ending}"
    [problem] = read([{"question": "q", "answer": solution}])
    assert (problem.answer, problem.columns) == ("3", {"answer": solution})


def test_missing_values_and_long_prose_are_no_golds(tmp_path):
    goldless = ["nan", "NULL", "N/A", "<NA>", "We add all the numbers together and get 3."]
    golds = ["None", "Nan", "0", "1/2/2024", "all real numbers"]
    path = tmp_path / "data.csv"
    path.write_text("question,answer\n" + "".join(f"q {a},{a}\n" for a in goldless + golds))
    loaded = read_source(c.Source(path), c.Data(), held_out=False)
    assert [p.answer for p in loaded.problems if p.id in loaded.goldless] == goldless


@pytest.mark.parametrize("name", ["data.jsonl", "data.parquet"])
def test_columns_can_be_named_by_hand(read, name):
    rows = [{"Task": "t", "question": "no", "answer": 0, "extra": {"gold": n}} for n in (4, 4)]
    names = {"question_column": "task", "answer_column": "extra.gold"}
    [problem] = read(rows, name, **names)
    assert (problem.messages[0]["content"], problem.answer) == ("t", "4")
    assert problem.columns == {"question": "no", "answer": 0, "extra": {"gold": 4}}
    rows[1]["extra"] = {"gold": 5}
    with pytest.raises(InputError, match="holds no problems"):
        read(rows, name, **names)


def test_a_gold_that_is_no_text_reaches_ones_own_judger_as_a_column(read):
    row = {"prompt": "q", "reward_model": {"ground_truth": {"target": 9, "numbers": [4, 5]}}}
    [problem] = read([row], require_answer=False)
    assert (problem.answer, problem.columns) == ("", {"reward_model": row["reward_model"]})


def test_alpacas_system_message_is_used_and_its_history_is_not_lost(read):
    row = {"instruction": "q", "output": "4", "system": "s", "history": []}
    assert [message["content"] for message in read([row])[0].messages] == ["s", "q"]
    with pytest.raises(InputError, match="row 1: a history is not read"):
        read([{**row, "history": [["a", "b"]]}])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n \n"])
def test_encodings_and_line_endings_do_not_matter(read, encoding, newline):
    questions = ["café?", "a\u2028b"]
    lines = [json.dumps({"question": q, "answer": 1}, ensure_ascii=False) for q in questions]
    problems = read(newline.join(lines).encode(encoding))
    assert [problem.messages[0]["content"] for problem in problems] == questions


@pytest.mark.parametrize(
    ("written", "gold"),
    [
        ('"025"', "025"),
        ("27.0", "27.0"),
        ('"1,200"', "1,200"),
        ("0", "0"),
        ("9007199254740993", "9007199254740993"),
        ("0.12345678901234567890123", "0.12345678901234567890123"),
        ("1e-7", "0.0000001"),
    ],
)
def test_golds_are_kept_exactly(read, written, gold):
    assert read(f'{{"question": "q", "answer": {written}}}'.encode())[0].answer == gold


def test_invisible_differences_do_not_make_a_new_problem(read):
    forms = ["caf\u00e9 open?", "cafe\u0301 open?", "caf\u00e9\xa0open?", " caf\u00e9 open?\n"]
    [problem] = read([{"question": form, "answer": 1} for form in forms])
    assert problem.messages[0]["content"] == forms[0]


def test_parquet_numbers_are_kept_exactly(read):
    assert read([{"question": "q", "answer": 2**53 + 1}], "a.parquet")[0].answer == str(2**53 + 1)
    assert read([{"question": "q", "answer": 0.1}], "a.parquet")[0].answer == "0.1"


def test_repeats_are_merged_and_conflicts_dropped_and_both_are_reported(read, caplog):
    caplog.set_level("INFO", "xdapo")
    rows = [
        {"question": q, "answer": a} for q, a in [("a", 1), ("b", 2), ("c", 3)] * 100 + [("b", 9)]
    ]
    assert [problem.answer for problem in read(rows)] == ["1", "3"]
    assert "301 rows hold 3 distinct problems" in caplog.text
    assert (
        "dropped 1 problems whose repeats disagree on the answer (the first at row 301)"
        in caplog.text
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "holds no problems"),
        (b'{"question": "q", "answer": 1}\n{"question": "r", "ans', "row 2: not valid JSON"),
        (b"[1, 2]", "row 1: not a JSON object"),
        (
            b'{"frage": "q", "answer": 1}',
            "row 1: no value in any of the columns prompt.*it has frage",
        ),
        (b'{"question": "q", "answer": null}', "row 1: no value"),
        (b'{"question": "q", "answer": " "}', "answer is empty"),
        (b'{"question": "q", "answer": NaN}', "answer is empty"),
        (b'{"question": "q", "answer": [[1, 2], 3]}', "must be text or a number"),
        (b'{"question": "", "answer": 1}', "question is empty"),
        (b'{"question": "\\ud800", "answer": 1}', "surrogate"),
        (b'{"prompt": [{"role": "assistant", "content": "x"}], "answer": 1}', "must be the user's"),
        (b'{"question": "caf\xe9", "answer": 1}', "UTF-8"),
        (b"PAR1 cut short", "not a whole parquet file"),
    ],
)
def test_a_broken_file_is_refused_with_its_name_row_and_cause(read, content, cause):
    with pytest.raises(InputError, match=rf"data\.jsonl.*{cause}"):
        read(content)

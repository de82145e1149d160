import json
import os
import re
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tiny import make_problem, make_tokenizer

from xdapo import config as c
from xdapo.data.corpus import hold_out, read_sources
from xdapo.data.demo import demo_rows
from xdapo.data.problems import read_problems, read_source
from xdapo.data.prompts import Renderer
from xdapo.data.sampler import ProblemSampler
from xdapo.errors import InputError

GSM8K = {"question": "Two and two?", "answer": "2 + 2 = <<2+2=4>>4\n#### 4"}
DAPO = {
    "data_source": "math_dapo",
    "prompt": [{"content": "Two and two?", "role": "user"}],
    "reward_model": {"ground_truth": "4", "style": "rule"},
}


@pytest.fixture
def read(tmp_path):
    def write_and_read(rows, name="data.jsonl", **config):
        path = tmp_path / name
        if isinstance(rows, bytes):
            path.write_bytes(rows)
        elif name.endswith(".parquet"):
            pq.write_table(pa.Table.from_pylist(rows), path)
        else:
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return read_problems(str(path), c.Data(**config))

    return write_and_read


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
    reading = read_source(c.Source(path), c.Data(), held_out=False)
    assert [p.answer for p in reading.problems if p.id in reading.goldless] == goldless


def test_spellings_of_one_number_are_no_conflict(read, tmp_path):
    firsts, seconds = ["27", "1,200", "0.5", str(2**53)], ["27.0", "1200", "1/2", str(2**53 + 1)]
    one, other = (
        [{"question": f"q{n}", "answer": gold} for n, gold in enumerate(golds)]
        for golds in (firsts, seconds)
    )
    assert [problem.answer for problem in read(one + other)] == firsts[:3]
    read(one, "a.jsonl"), read(other, "b.jsonl")
    data = c.Data(train=[str(tmp_path / name) for name in ("a.jsonl", "b.jsonl")])
    training, _ = read_sources(c.Experiment(name="x", steps=1, data=data), trains=True)
    assert [[p.answer for p in reading.problems] for reading in training] == [firsts[:3], []]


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
        (b'{"question": "q", "answer": NaN}', "must be text or a number"),
        (b'{"question": "q", "answer": [1, 2]}', "must be text or a number"),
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


def test_the_prompt_is_under_full_control(read, tmp_path):
    row = {**DAPO, "prompt": [{"role": "system", "content": "old"}, *DAPO["prompt"]]}

    def prompt(**config):
        renderer = Renderer(c.Data(**config), make_tokenizer())
        [problem] = renderer.tokenize(read([row], **config), "data")
        assert make_tokenizer().decode(problem.prompt) == renderer.render(problem)
        return renderer.render(problem)

    assert prompt() == "[system]old<eos>[user]Two and two?<eos>[assistant]"
    assert prompt(
        system="new", template="{problem} \\boxed{}", template_kwargs={"think": True}
    ) == ("[system]new<eos>[user]Two and two? \\boxed{}<eos>[assistant]<think>")
    assert prompt(chat_template=None, template="Q: {problem}\nA:") == "old\n\nQ: Two and two?\nA:"
    (tmp_path / "own.jinja").write_text("<{{ messages[-1].content }}>")
    assert prompt(chat_template=str(tmp_path / "own.jinja")) == "<Two and two?>"
    with pytest.raises(InputError, match="thinking, which the chat template never reads"):
        prompt(template_kwargs={"thinking": True})


def test_a_model_with_no_chat_template_is_told_how_to_go_without():
    tokenizer = make_tokenizer()
    tokenizer.chat_template = None
    with pytest.raises(InputError, match=r"data\.chat_template=none"):
        Renderer(c.Data(), tokenizer)


def test_a_prompt_that_the_chat_template_makes_too_long_is_dropped_with_a_count(read, caplog):
    problems = read([{"question": "x" * length, "answer": length} for length in (2, 3)])
    [kept] = Renderer(c.Data(max_prompt_tokens=20), make_tokenizer()).tokenize(problems, "data")
    assert (kept.answer, len(kept.prompt)) == ("2", 20)
    assert "dropped 1 of 2 prompts" in caplog.text


def test_a_huge_prompt_is_dropped_unread_and_a_long_one_that_fits_is_whole(read):
    tokenizer, lengths = make_tokenizer(), []
    tokenizer.add_tokens(["w" * 50])

    def measuring(texts, **options):
        lengths.extend(map(len, texts))
        return tokenizer(texts, **options)

    problems = read([{"question": text, "answer": 1} for text in ("x" * 10**6, "w" * 50 * 300)])
    config = c.Data(max_prompt_tokens=300, chat_template=None)
    [kept] = Renderer(config, measuring).tokenize(problems, "data")
    assert (len(kept.prompt), max(lengths)) == (300, 15_000)


def test_the_held_out_slice_does_not_depend_on_row_order(read):
    rows = [{"question": f"q{n}", "answer": n} for n in range(50)]
    slices = [[p.answer for p in hold_out(read(order), 8)] for order in (rows, rows[::-1])]
    assert slices[0] == slices[1]
    assert (len(slices[0]), len(hold_out(read(rows), 256))) == (8, 10)


def test_demo_answers_are_right_and_no_held_out_sum_is_trained_on():
    def sums(held_out):
        found = []
        for row in demo_rows(held_out=held_out):
            a, b = map(int, re.findall(r"\d+", row["question"]))
            sign = "+" if "more" in row["question"] else "-" if "left" in row["question"] else "*"
            assert int(row["answer"]) == {"+": a + b, "-": a - b, "*": a * b}[sign]
            found.append((sign, *sorted((a, b))))
        return found

    assert len(set(sums(True))) == 96
    assert not set(sums(True)) & set(sums(False))


def draws(seed, count, start=0):
    sampler = ProblemSampler([make_problem(str(n)) for n in range(10)], c.Sampler(), seed, 3)
    sampler.drawn = start
    return [sampler.draw() for _ in range(count)]


def order(groups):
    return [group.problem.answer for group in groups]


def test_each_epoch_is_a_new_seeded_order_of_all_the_problems():
    epochs = [order(draws(0, 30))[start : start + 10] for start in (0, 10, 20)]
    assert all(Counter(epoch) == Counter("0123456789") for epoch in epochs)
    assert epochs[0] != epochs[1]
    assert order(draws(0, 30)) == order(draws(0, 30)) != order(draws(1, 30))
    for start in (4, 10):
        assert order(draws(0, 12, start)) == order(draws(0, 30))[start : start + 12]


def test_ids_draws_and_seeds_stay_what_saved_runs_hold(read):
    assert read([GSM8K])[0].id == "6af9e531c0c5efbf"
    assert "".join(order(draws(7, 20))) == "80713624599086713425"
    assert draws(7, 3)[2].rollouts[1].seed == 17029620844613294050


def test_no_two_rollouts_share_a_random_stream():
    seeds = [r.seed for seed in (0, 1) for group in draws(seed, 30) for r in group.rollouts]
    assert len(set(seeds)) == len(seeds) == 480


needs_public_data = pytest.mark.skipif(
    "XDAPO_TEST_DATA" not in os.environ, reason="XDAPO_TEST_DATA is not set"
)


@needs_public_data
@pytest.mark.parametrize(
    ("name", "rows", "distinct", "conflicts"),
    [
        ("dapo_math_17k.parquet", 17917, 17398, 7),
        ("xtuner_gsm8k_val.jsonl", 100, 100, 0),
        ("gsm8k_train_2000.jsonl", 2000, 2000, 0),
        ("gsm8k_test.jsonl", 1319, 1319, 0),
        ("math500.jsonl", 500, 500, 0),
        ("aime24.jsonl", 30, 30, 0),
        ("amc23.jsonl", 40, 40, 0),
    ],
)
def test_public_files_load_whole_with_no_options(name, rows, distinct, conflicts):
    source = c.Source(Path(os.environ["XDAPO_TEST_DATA"]) / name)
    reading = read_source(source, c.Data(), held_out=False)
    counts = reading.counts
    assert (counts.rows, counts.distinct, counts.conflicts) == (rows, distinct, conflicts)
    assert len(reading.problems) == distinct - conflicts


@needs_public_data
def test_maths_boxed_solutions_give_its_published_answers():
    path = str(Path(os.environ["XDAPO_TEST_DATA"]) / "math500.jsonl")
    from_boxes = read_problems(path, c.Data(answer_column="solution"))
    assert [p.answer for p in from_boxes] == [p.answer for p in read_problems(path, c.Data())]

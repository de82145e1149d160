"""Chats, lists of golds, and the rows that get a warning."""

import json
import re

import pytest
from judging import scored

from xdapo import config as c
from xdapo.data.problems import read_source
from xdapo.errors import InputError

FORMATS = ["data.jsonl", "data.parquet"]
USER = {"role": "user", "content": "2+2?"}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 2}}}


@pytest.mark.parametrize(
    ("columns", "asked"),
    [
        ({"choices": ["3", "4"]}, "Which?\n\n0. 3\n\n1. 4"),
        ({"Options": ["3", "4"], "answer": "B"}, "Which?\n\nA. 3\n\nB. 4"),
        ({"options": ["1", "2"]}, "Which?\n\n1\n\n2"),
        ({"choices": {"label": ["A", "B"], "text": ["x", "y"]}}, "Which?\n\nA. x\n\nB. y"),
        ({"A": "which", "B": "that"}, "Which?\n\nA. which\n\nB. that"),
        ({"option_a": 3, "option_b": 4}, "Which?\n\nA. 3\n\nB. 4"),
        ({"choices": [{"label": "A", "text": "x"}]}, "Which?\n\nA. x"),
        ({"options": {"A": "x", "B": "y"}}, "Which?\n\nA. x\n\nB. y"),
        ({"answer": "<", "answerChoices": ["<", ">"]}, "Which?\n\n<\n\n>"),
        ({"question": "3 or 4?", "choices": ["3", "4"]}, "3 or 4?\n\n0. 3\n\n1. 4"),
        ({"sql_context": "TABLE t"}, "TABLE t\n\nWhich?"),
        (
            {"question": None, "instruction": "Add.", "input": "3 4", "context": "c"},
            "c\n\nAdd.\n\n3 4",
        ),
        ({"Body": "Ann has 3."}, "Ann has 3.\n\nWhich?"),
        ({"context": "Ann has 3.", "input": "3 4"}, "Ann has 3.\n\nWhich?\n\n3 4"),
        ({"question": None, "prompt": [USER], "passage": "Add."}, "Add.\n\n2+2?"),
    ],
)
def test_a_column_of_the_question_gets_a_warning_with_a_prompt_that_works(
    read, caplog, columns, asked
):
    rows = [{"question": "Which?", "answer": 1} | columns]
    read(rows)
    [warning] = caplog.messages
    assert list(columns)[-1] in warning or "Options" in warning
    suggested = eval(re.search(r"set data\.prompt: (.*)", warning)[1])
    caplog.clear()
    assert read(rows, prompt=suggested.prompt)[0].question == asked
    assert not caplog.messages


@pytest.mark.parametrize(
    "columns",
    [
        {"choices": ["3", "4"], "context": "", "images": [], "level": "hard", "solution": "So."},
        {"a": 3, "b": 4},
        {"c": 7},
        {"question": "Even? (A) 3 (B) 4", "choices": ["3", "4"], "answer": "B"},
        {
            "question": None,
            "instruction": "Add",
            "input": "1 3",
            "text": "Task: Add\nInput: 1 3\n4",
        },
        {"question": "It costs $5.\ne.g. for $3"},
        {"text": "Is 3 or 4 even? It is 4."},
    ],
)
def test_a_column_that_the_question_holds_or_needs_not_gets_no_warning(read, caplog, columns):
    read([{"question": "Is 3 or 4 even?", "answer": 4} | columns])
    assert not caplog.messages


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [{"role": "user", "content": "<image>Find x."}], "images": ["a.png"]},
        {"question": "Find x in <image 1>.", "image_1": {"path": "a.png"}},
        {"question": "<video> How many?", "videos": ["a.mp4"]},
        {"prompt": [{"role": "user", "content": [{"type": "image_url", "image_url": "a"}]}]},
    ],
)
def test_images_are_refused(read, row):
    with pytest.raises(InputError, match=r"row 1: .*images, audio and video are not supported"):
        read([row | {"answer": 1}])


def test_choices_beside_a_nested_question_get_a_warning(read, caplog):
    rows = [{"question": {"stem": "Why?", "choices": [{"text": "x", "label": "A"}]}, "answer": "A"}]
    read(rows, question_column="question.stem")
    suggested = eval(re.search(r"set data\.prompt: (.*)", caplog.text)[1])
    assert read(rows * 2, prompt=suggested.prompt)[0].question == "Why?\n\nA. x"


def test_an_image_mark_with_no_column_gets_a_warning(read, caplog):
    read([{"question": "<image>Find x.", "answer": 1}])
    assert "have a mark in place of an image" in caplog.text


@pytest.mark.parametrize(
    ("turn", "is_finished"),
    [
        ("It makes 4, of course.", True),
        ("So $\\boxed{4.0}$", True),
        ("The answer is (", False),
        ("Step 4 of 9:", False),
        ("Let me think.", False),
    ],
)
def test_only_a_finished_turn_of_the_assistant_gets_a_warning(read, caplog, turn, is_finished):
    read([{"prompt": [USER, {"role": "assistant", "content": turn}], "answer": 4}])
    assert ("turn that gives the answer" in caplog.text) == is_finished


def test_a_function_call_field_is_a_tool_call(read):
    calling = {"role": "assistant", "content": None, "function_call": CALL["function"]}
    [problem] = read(
        [{"prompt": [USER, calling, {"role": "function", "content": "4"}], "answer": 4}]
    )
    assert problem.messages[1:] == [
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "4"},
    ]


def test_an_image_that_the_question_does_not_mark_gets_a_warning(read, caplog):
    read([{"question": "Find x.", "image": "a.png", "answer": 1}])
    assert "asked without their column image" in caplog.text


@pytest.mark.parametrize("name", FORMATS)
def test_tool_calls_are_kept_and_tell_problems_apart(read, name):
    def chat(arguments):
        call = CALL | {"function": {"name": "add", "arguments": arguments}}
        result = {"role": "tool", "content": "4", "tool_call_id": "c"}
        return [USER, {"role": "assistant", "content": "", "tool_calls": [call]}, result]

    chats = [chat({"a": 2}), chat({"b": 2})]
    rows = [{"prompt": json.loads(json.dumps(c).replace('""', "null")), "answer": 4} for c in chats]
    assert [problem.messages for problem in read(rows, name)] == chats


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [{"from": "human", "value": "2+2?"}]},
        {"conversations": [{"from": "user", "value": "2+2?"}]},
        {"prompt": str([{"from": "human", "value": "2+2?"}])},
        {"messages": [{"role": "Human", "content": "2+2?"}]},
        {"prompt": [{"role": "user", "content": [{"type": "text", "text": "2+2?"}]}]},
        {"prompt": [json.dumps(USER)]},
    ],
)
def test_other_spellings_of_a_chat_are_read(read, row, name):
    assert read([row | {"answer": 4}], name)[0].messages == [USER]


def test_the_parts_of_a_message_are_not_run_together(read):
    parts = [{"type": "text", "text": text} for text in ("Add ", "2", "3")]
    assert read([{"prompt": [USER | {"content": parts}], "answer": 5}])[0].question == "Add 2\n3"


def test_a_sharegpt_call_is_a_tool_call(read):
    turns = [
        ("human", "2+2?"),
        ("function_call", json.dumps(CALL["function"])),
        ("observation", "4"),
    ]
    [problem] = read([{"conversations": [{"from": f, "value": v} for f, v in turns], "answer": 4}])
    calling = {"role": "assistant", "content": "", "tool_calls": [CALL]}
    assert problem.messages == [USER, calling, {"role": "tool", "content": "4"}]


async def test_a_started_turn_is_judged_with_the_response_that_continues_it(read, caplog):
    row = {"prompt": [USER, {"role": "assistant", "content": "It is \\boxed{"}], "answer": 4}
    [problem] = read([row], template="Q: {problem}")
    assert (problem.question, caplog.messages) == ("Q: 2+2?", [])
    assert (await scored(c.MathJudger(), "4}", problem=problem)).verdict.correct
    read([row | {"prompt": [USER, {"role": "assistant", "content": "It is \\boxed{4}."}]}])
    assert "end in an assistant's turn that gives the answer" in caplog.text


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("empty", ["", " ", None, "['']"])
def test_a_few_empty_golds_are_dropped_with_a_count_and_most_are_refused(
    read, tmp_path, caplog, name, empty
):
    rows = [{"question": f"q{n}", "answer": str(n)} for n in range(5)]
    gaps = [{"question": "r", "answer": empty}]
    assert len(read(rows + gaps * 2, name)) == 5
    assert "dropped 2 of 7 rows that have no answer (row 6: " in caplog.text
    assert read_source(c.Source(tmp_path / name), c.Data(), held_out=False).counts.empty == 2
    with pytest.raises(InputError, match=r"row 6: .*6 of 11 rows have no answer"):
        read(rows + gaps * 6, name)
    with pytest.raises(InputError, match="row 6: "):
        read(rows + gaps, name, require_answer=True)


def test_a_rare_empty_question_is_dropped_with_a_count(read, caplog):
    rows = [{"question": f"q{n}" * bool(n), "answer": n} for n in range(100)]
    assert len(read(rows)) == 99
    assert "dropped 1 of 100 rows that have no question" in caplog.text


@pytest.mark.parametrize(
    ("value", "gold"),
    [
        ("['4']", "4"),
        ('["4"]', "4"),
        (["4", "4", "", None], "4"),
        ("['\\\\frac{1}{2}']", "\\frac{1}{2}"),
        ("['\\frac{1}{2}']", "\\frac{1}{2}"),
        ('["\\u03c0"]', "π"),
        (True, "True"),
        ([False], "False"),
        ("[1, 2]", "[1, 2]"),
        ("[4]", "[4]"),
        ("[]", "[]"),
    ],
)
def test_a_gold_in_a_list_or_a_boolean_is_text(read, value, gold):
    [problem] = read([{"question": "q", "answer": value}])
    assert (problem.answer, problem.answers) == (gold, ())


@pytest.mark.parametrize("judger", [c.MathJudger(), c.StrictJudger()], ids=["math", "strict"])
@pytest.mark.parametrize("value", [["4.7", "470"], [4.7, 470], "['4.7', '470']", "['4.7' '470']"])
async def test_any_of_several_golds_is_right(read, value, judger):
    [problem] = read([{"question": "q", "reward_model": {"ground_truth": value}}])
    rollouts = [await scored(judger, f"Answer: {n}", problem=problem) for n in (4.7, 470, 47)]
    assert [rollout.verdict.correct for rollout in rollouts] == [True, True, False]
    assert problem.ground_truth == value
    assert problem.answer == (value if isinstance(value, str) else '["4.7", "470"]')


def test_a_list_stays_a_column_where_no_answer_is_required(read):
    [problem] = read([{"question": "q", "ground_truth": [4, 5]}], require_answer=False)
    assert (problem.answer, problem.columns) == ("", {"ground_truth": [4, 5]})


@pytest.mark.parametrize(
    "fields",
    [
        *({"question": f"Find ${latex}$."} for latex in ("\frac12", "2 \times 3", "a \neq b")),
        *({"question": f"Find ${latex}$."} for latex in ("\beta", "\nu", "x \to 0", "x\right)")),
        {"answer": "\frac{1}{2}"},
    ],
)
def test_latex_that_has_lost_a_backslash_gets_a_warning_with_the_row(read, caplog, fields):
    fine = {"question": "Pick $x$:\nd) a\tto b\ne) $\\frac12 \\times 3$", "answer": 1}
    read([fine, {"question": "q", "answer": 1} | fields])
    [warning] = caplog.messages
    assert "1 rows seem to have lost a backslash of their LaTeX (the first at row 2)" in warning


@pytest.mark.parametrize(
    "gold", ["1/2/2026", "01.02.26", "2026-01-02", "2-Jan-26", "2-jan", "3:04:00 AM"]
)
def test_a_date_in_a_tables_gold_gets_a_warning_with_the_row(read, caplog, gold):
    assert read(f"question,answer\na,1/2\nb,3:4\nc,{gold}".encode(), "a.csv")[2].answer == gold
    [warning] = caplog.messages
    assert f"(the first at row 4): {gold}" in warning


@pytest.mark.parametrize("line", ["b\t12,5", "b\t1.200,5", "b\t5-", "b\t(5)", "Total\t9"])
def test_a_local_number_or_a_total_in_a_table_gets_a_warning_with_the_row(read, caplog, line):
    read(f"question\tanswer\na\t1,200\n{line}".encode(), "a.tsv")
    [warning] = caplog.messages
    assert "1 rows" in warning and "(the first at row 3)" in warning

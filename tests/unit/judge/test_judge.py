import asyncio
import json
import os
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from judging import aclosing_judger, scored
from tiny import make_problem, make_rollout

from xdapo import Verdict
from xdapo import config as c
from xdapo.errors import InputError, RunError
from xdapo.judge.judgers import build_judger
from xdapo.judge.math.extract import last_number, stated_answer
from xdapo.judge.scorer import Scorer, overlong_penalty
from xdapo.types import Finish

RIGHT = [
    *(("540", form) for form in ("**Answer:** 540", "Answer: 540.", "Answer: 540.0", "#### 540")),
    *(
        ("540", form)
        for form in ("\\boxed{540}", "**Answer: 540**", "Answer:\n$540$", "answer: \\$540")
    ),
    ("540", "**Final Answer**:\n\\[\n\\boxed{540}\n\\]"),
    ("540", "Answer: 540\n" + "And so the story goes on and on. " * 40),
    ("540", "Answer: 12\nNo, wait.\nAnswer: 540"),
    ("540", "\\boxed{12} is wrong, so it is \\boxed{540}"),
    ("540", "\\boxed{540}\n#### 3. Check the result"),
    ("540", "\\boxed{x = 540}"),
    ("540", "Answer: 540. " + "And so the story goes on and on. " * 40),
    ("540", "\\boxed{540}\nTo verify the answer: plug it back in."),
    ("540", "Answer: 540\n\nLet me check the answer:\nWe add 500 and 40."),
    ("540", "Final Answer: The final answer is $540$. I hope it is correct."),
    ("540", "Answer:\n\nAnswer: 540"),
    *(("540", form) for form in ("Answer: __540__", "Answer: $**540**", "The answer is: 540")),
    *(("540", "\\boxed{540}\n#### " + heading) for heading in ("2. $x=3$", "验证", "3. Is it")),
    *(
        ("540", form)
        for form in (
            "\\boxed{\\text{Answer: } 540}",
            "\\boxed{\\text{Final Answer: 540}}",
            "\\boxed{Answer: 540}",
            "\\textbf{Answer:} 540",
            "\\textbf{Answer}: 540",
            "\\[ \\text{Answer: } 540 \\]",
            "$\\text{Answer: 540}$",
            "\\boxed{540}\n\n**Final Answer:** Janet makes $540 every day.",
            "#### 540\nAnswer: There are **540** apples.",
            "Answer: 540\n\nLet me verify the answer: 540 / 6 = 90",
            "Answer: \\boxed{540} miles, whether or not it rains",
            "Answer: The number of red or blue balls is \\boxed{540}.",
            "Answer: After 3 days, \\boxed{540} are left, 20 of them red.",
            "Answer: 540 \\boxed{540}",
            "Answer: 所以, \\boxed{540}",
            "Answer: \\boxed{540}, " + "\\a" * 90 + " in all",
            "Answer: 6 \\cdot 90 = \\boxed{540}",
            "**Answer:** $\\boxed{540}$, as expected.",
        )
    ),
    ("1200", "\\boxed{1200}\nFinal Answer: The cost is \\(1,200\\) dollars."),
    ("1, 2", "Answer: 1, \\boxed{2}"),
    ("025", "Answer: 25"),
    ("27.0", "Answer: 27"),
    ("1,200", "Answer: 1200"),
    ("1200", "\\boxed{1{,}200}"),
    ("1200", "Answer: 1 200"),
    ("0", "Answer: 0"),
    ("-0.5", "\\boxed{-\\dfrac{1}{2}}"),
    ("\\frac{\\sqrt{2}}{2}", "\\boxed{\\frac{1}{\\sqrt{2}}}"),
    ("2^{-70}", "\\boxed{\\frac{1}{2^{70}}}"),
    ("1, 2, 3", "\\boxed{3}, \\boxed{2} and \\boxed{1}"),
    ("\\{1, 2\\}", "\\boxed{\\{2, 1\\}}"),
]
WRONG = [
    ("2^{-70}", "\\boxed{2^{-71}}"),
    ("0", "\\boxed{2^{-71}}"),
    ("9007199254740993", "Answer: 9007199254740992"),
    ("1, 2, 3", "\\boxed{1, 2}"),
    ("1, 2, 3", "\\boxed{3}"),
    ("7", "\\boxed{\\pm 7}"),
    ("7", "Answer: -7"),
    *(
        ("7", form)
        for form in ("Answer: 5 or 7", "Answer: 7 or 5", "Answer: 5, 6, 7", "Answer: 7, 8")
    ),
    *(
        ("7", form)
        for form in ("\\boxed{5} or \\boxed{7}", "$\\boxed{5}$, $\\boxed{7}$", "Answer: 3 4")
    ),
    ("7", "Answer: 7\nAnswer: 8"),
    ("7", "\\boxed{3}, or maybe \\boxed{7}"),
    ("7", "x=\\boxed{3} or x=\\boxed{7}"),
    ("7", "Answer: \\boxed{7} or 8"),
    *(
        ("540", form)
        for form in (
            "Answer: 541, 539, \\boxed{540}",
            "Answer: $541$ and $\\boxed{540}$",
            "Answer: 541 \\boxed{540}",
            "Answer: \\boxed{540} miles, 541 miles",
            "Answer: \\boxed{540} or more",
            "Answer: 541, or it could well be \\boxed{540}",
            "Answer: not \\boxed{540}",
            "Answer: it can't be $\\boxed{540}$",
            "Answer: 540. Or maybe 541",
            "\\boxed{541 or Answer: 540}",
            "\\boxed{541}, \\boxed{Answer: 540}",
            "\\text{Answer: 540} or 541",
            "\\boxed{540}\nFinal Answer: Janet makes $541 every day.",
            "\\boxed{540}\nFinal Answer: Janet makes 540 or 541.",
            "\\boxed{540}\nFinal Answer: Janet doesn't make 540.",
            "\\boxed{540}\nFinal Answer: Janet makes 540 thousand.",
            "Answer: 540\nNo, the answer: 540 + 1 = 541",
        )
    ),
    ("7", "Answer: 3 Answer: 7"),
    ("7", "It is 7."),
    ("7", "\\boxed{7"),
    ("7", "Answer: 1/0"),
]


async def verdicts(cases, config=None):
    async with aclosing_judger(config or c.MathJudger(timeout_s=30)) as judger:
        return [await judger.judge(response, make_problem(gold)) for gold, response in cases]


async def test_the_whole_last_stated_answer_is_compared():
    cases = RIGHT + WRONG
    results = await verdicts(cases)
    assert [case for case, verdict in zip(cases, results, strict=True) if verdict.correct] == RIGHT
    assert {(v.correct, v.reward) for v in results} == {(True, 1.0), (False, -1.0)}


def test_verdicts_are_the_same_from_another_thread():
    cases, results = [RIGHT[-3], WRONG[0]], []
    thread = threading.Thread(target=lambda: results.extend(asyncio.run(verdicts(cases))))
    thread.start()
    thread.join()
    assert [verdict.correct for verdict in results] == [True, False]


@pytest.mark.parametrize(
    "text", ["#### 3. Check", "#### Step 3", "##### 3", "\\boxed{}", "Answer:", ""]
)
def test_these_state_no_answer(text):
    assert stated_answer(text) is None


@pytest.mark.parametrize(
    "piece",
    [
        "\\boxed{",
        "{",
        "}",
        "Answer:",
        "#### a",
        "1,",
        " ",
        "\\boxed{1}",
        "Answer: 1}\n",
        "Answer: 1, \\boxed{1} or ",
    ],
)
def test_a_huge_repetitive_response_is_still_read(piece):
    text = piece * 100_000 + "\nAnswer: 7"
    assert (stated_answer(text), last_number(text)) == ("7", "7")


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("9 - 2 = 7 left.", "7"),
        ("9-2", "2"),
        ("it is -7.", "-7"),
        ("costs $1,200.50.", "1,200.50"),
        ("1,2,3", "3"),
        ("about .5", ".5"),
        ("\u22121{,}200", "-1,200"),
        ("so \\frac{1}{2}", "\\frac{1}{2}"),
        ("none", None),
    ],
)
def test_last_number(text, number):
    assert last_number(text) == number


def test_a_gold_that_cannot_match_itself_is_refused():
    stated, numeric = (
        build_judger(c.MathJudger()),
        build_judger(c.MathJudger(extract="last_number")),
    )
    assert all(stated.accepts(make_problem(gold)) for gold, _ in RIGHT + WRONG)
    unreadable = ["\\frac{1}{2", "1}{2", "$ $", "\frac{1}{2}", "So it is \\boxed{2}.", "a b " * 300]
    assert not [gold for gold in unreadable if stated.accepts(make_problem(gold))]
    assert stated.accepts(make_problem("\\boxed{\\frac{1}{2}}"))
    assert numeric.accepts(make_problem("1,200"))
    assert not numeric.accepts(make_problem("\\pi"))


async def test_only_text_after_the_marker_counts():
    config = c.MathJudger(after="</think>")
    assert (await scored(config, "\\boxed{5}</think>Answer: 7")).verdict.correct
    for text in ("<think>maybe \\boxed{7}", "\\boxed{7}</think>no idea"):
        assert (await scored(config, text)).verdict == Verdict(-1.0, False, answer="")


async def test_a_cut_off_response_is_wrong_unless_configured():
    assert not (await scored(c.MathJudger(), "\\boxed{7}", Finish.LENGTH)).verdict.correct
    assert (
        await scored(c.MathJudger(cut_off="judge"), "\\boxed{7}", Finish.LENGTH)
    ).verdict.correct


async def test_the_overlong_penalty_ramps_over_its_buffer_and_leaves_correct_alone():
    overlong = c.Overlong(buffer_tokens=4, penalty=2.0)
    assert [overlong_penalty(overlong, n, 10) for n in (1, 6, 7, 10)] == [0, 0, -0.5, -2]
    rollout = await scored(c.MathJudger(), "Answer: 7", overlong=overlong)
    assert rollout.verdict == Verdict(0.0, True, {"overlong": -1.0}, "7")


async def exits(response, answer):
    sys.exit(3)


async def cancels_itself(response, answer):
    raise asyncio.CancelledError


async def async_judge(response, answer, **columns):
    return Verdict(np.float32(0.5), np.bool_(True), {"level": columns["level"]})


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda response, answer: response == answer, Verdict(1.0, True)),
        (lambda response, answer: np.bool_(False), Verdict(-1.0, False)),
        (lambda response, answer, level: level / 4, Verdict(0.5)),
        (async_judge, Verdict(0.5, True, {"level": 2.0})),
    ],
)
async def test_a_users_function_gets_the_columns_it_asks_for(function, expected):
    problem = make_problem("7", level=2, response="a column that shares a parameter's name")
    rollout = await scored(c.FunctionJudger(function=function), "7", problem=problem)
    assert rollout.verdict == expected


def test_a_function_that_needs_a_missing_column_is_refused_at_the_start():
    judger = build_judger(c.FunctionJudger(function=lambda response, answer, tests: True))
    with pytest.raises(InputError, match=r"'tests'.*level"):
        judger.accepts(make_problem(level=2))


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda *_: 1 / 0, "ZeroDivisionError"),
        (lambda *_: None, "not None"),
        (lambda *_: sys.exit(3), "SystemExit"),
        (exits, "SystemExit"),
        (cancels_itself, "CancelledError"),
        (lambda *_: float("nan"), "not finite"),
        (lambda *_: next(iter([])), "StopIteration"),
        (lambda *_: threading.Event().wait(5), "judger.timeout_s"),
    ],
)
async def test_a_judgers_failure_is_an_error_and_not_a_wrong_answer(function, cause):
    rollout = await scored(c.FunctionJudger(function=function, timeout_s=1), "7")
    assert rollout.verdict is None
    assert cause in rollout.error


async def test_a_high_error_rate_stops_the_run_and_a_low_one_does_not():
    config = c.FunctionJudger(function=lambda response, answer: 1 / int(answer))
    scorer = Scorer(build_judger(config), config, lambda _: "", None, 10)
    for call in range(500):
        await scorer(make_problem(str(call % 20)), make_rollout([1]))
    with pytest.raises(RunError, match="ZeroDivisionError"):
        for _ in range(21):
            await scorer(make_problem("0"), make_rollout([1]))


async def test_a_blocking_judger_leaves_the_event_loop_free():
    entered, released = threading.Event(), threading.Event()
    config = c.FunctionJudger(function=lambda *_: entered.set() or released.wait(20))
    task = asyncio.create_task(scored(config, ""))
    await asyncio.to_thread(entered.wait, 20)
    released.set()  # only a running loop gets here while the judger waits
    assert (await task).verdict.correct


@pytest.mark.parametrize(
    ("gold", "response", "answer", "correct"),
    [
        ("1200", "ANSWER : $1,200$ feet", "1200", True),
        ("540", "Answer: 3\nAnswer:\n\\boxed{x = 540}", "540}", False),
        ("540", "Answer: 3\nAnswer:\n\\boxed{540}", "540", True),
        ("\\frac{1}{2}", "Answer: y = \\frac12", "\\frac{1}{2}", True),
        ("\\sqrt3", "Answer: \\sqrt{3}^\\circ", "\\sqrt{3}", True),
        ("\\text{odd}", "Answer: an odd", "odd", True),
        ("540", "Answer: 540.", "540.", False),
        ("540", "**Answer:** 540", "**540", False),
        ("025", "Answer: 25", "25", False),
        ("0.5", "Answer: 1/2", "1/2", False),
        ("540", "\\boxed{540}", "", False),
        ("540", "Answer: 540\n" + "." * 288, "540", True),
        ("540", "Answer: 540\n" + "." * 289, "", False),
    ],
)
async def test_the_strict_judger_matches_strings_as_the_paper_did(gold, response, answer, correct):
    [verdict] = await verdicts([(gold, response)], c.StrictJudger())
    assert verdict == Verdict(1.0 if correct else -1.0, correct, answer=answer)


def test_the_strict_judger_refuses_a_gold_that_it_could_never_match():
    judger = build_judger(c.StrictJudger())
    golds = ["7", "feet", "1\n2", "9" * 300]
    assert [judger.accepts(make_problem(gold)) for gold in golds] == [True, False, False, False]


@pytest.mark.skipif("XDAPO_TEST_DATA" not in os.environ, reason="XDAPO_TEST_DATA is not set")
@pytest.mark.parametrize(
    ("name", "most_rejected", "mislabelled"),
    # Line 54 lists the gold's five values, as line 53 does in another order, but is marked wrong.
    [("judge_gsm8k", 0, []), ("judge_math", 2, []), ("judge_hard", 35, [54])],
)
async def test_labelled_responses_are_judged_as_labelled(name, most_rejected, mislabelled):
    lines = (Path(os.environ["XDAPO_TEST_DATA"]) / f"{name}.jsonl").read_text().splitlines()
    rows = [json.loads(line) for line in lines]
    results = await verdicts([(row["gold"], row["response"]) for row in rows])
    marks = [(row["correct"], verdict.correct) for row, verdict in zip(rows, results, strict=True)]
    assert [line for line, mark in enumerate(marks, 1) if mark == (False, True)] == mislabelled
    assert marks.count((True, False)) <= most_rejected

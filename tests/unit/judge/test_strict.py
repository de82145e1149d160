"""The DAPO paper's string match."""

import pytest
from judging import verdicts
from tiny import make_problem

from xdapo import Verdict
from xdapo import config as c
from xdapo.judge.judgers import build_judger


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

"""Which golds the math judger accepts."""

from math_cases import RIGHT, WRONG
from tiny import make_problem

from xdapo import config as c
from xdapo.judge.judgers import build_judger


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

"""What the scorer adds to a judger: the cut-off rule, the penalty and the error limit."""

import pytest
from judging import scored
from tiny import make_problem, make_rollout

from xdapo import Verdict
from xdapo import config as c
from xdapo.errors import RunError
from xdapo.judge.judgers import build_judger
from xdapo.judge.scorer import Scorer, overlong_penalty
from xdapo.types import FinishReason


async def test_a_cut_off_response_is_wrong_unless_configured():
    assert not (await scored(c.MathJudger(), "\\boxed{7}", FinishReason.LENGTH)).verdict.correct
    assert (
        await scored(c.MathJudger(cut_off="judge"), "\\boxed{7}", FinishReason.LENGTH)
    ).verdict.correct


async def test_the_overlong_penalty_ramps_over_its_buffer_and_leaves_correct_alone():
    overlong = c.Overlong(buffer_tokens=4, penalty=2.0)
    assert [overlong_penalty(overlong, n, 10) for n in (1, 6, 7, 10)] == [0, 0, -0.5, -2]
    rollout = await scored(c.MathJudger(), "Answer: 7", overlong=overlong)
    assert rollout.verdict == Verdict(0.0, True, {"overlong": -1.0}, "7")


async def test_a_high_error_rate_stops_the_run_and_a_low_one_does_not():
    config = c.FunctionJudger(function=lambda response, answer: 1 / int(answer))
    scorer = Scorer(build_judger(config), config, lambda _: "", None, 10)
    for call in range(500):
        await scorer(make_problem(str(call % 20)), make_rollout([1]))
    with pytest.raises(RunError, match="ZeroDivisionError"):
        for _ in range(21):
            await scorer(make_problem("0"), make_rollout([1]))

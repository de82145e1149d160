"""Judges and scores responses as a run does."""

from contextlib import asynccontextmanager

from tiny import make_problem, make_rollout

from xdapo import config as c
from xdapo.judge.judgers import build_judger
from xdapo.judge.scorer import Scorer
from xdapo.types import FinishReason


@asynccontextmanager
async def aclosing_judger(config):
    judger = build_judger(config)
    try:
        yield judger
    finally:
        await judger.close()


async def scored(config, text, finish=FinishReason.STOP, problem=None, overlong=None):
    rollout = make_rollout([1] * 8, finish=finish)
    async with aclosing_judger(config) as judger:
        await Scorer(judger, config, lambda _: text, overlong, 10)(
            problem or make_problem("7"), rollout
        )
    return rollout


async def verdicts(cases, config=None):
    async with aclosing_judger(config or c.MathJudger(timeout_s=30)) as judger:
        return [await judger.judge(response, make_problem(gold)) for gold, response in cases]

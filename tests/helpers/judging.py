"""Judges and scores responses as a run does."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import replace

from tiny import make_problem, make_rollout

from xdapo import config as c
from xdapo.judge.judgers import build_judger
from xdapo.judge.protocol import Response
from xdapo.judge.scorer import Scorer
from xdapo.types import FinishReason, Group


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
        scorer = Scorer(judger, config, Texts({rollout: text}), overlong=overlong, max_tokens=10)
        await score_all(scorer, Group(0, problem or make_problem("7"), [rollout]))
    return rollout


class Texts(dict):
    """Stands in for a tokenizer: it knows each rollout's text."""

    def last_turn(self, rollout):
        return self.get(rollout, "")

    def turns(self, rollout, special_tokens):
        return [{"role": "assistant", "content": self.last_turn(rollout)}]


async def score_all(scorer, group):
    await asyncio.gather(*(scorer.score_response(group.problem, r, 0) for r in group.rollouts))
    await scorer.score_group(group, 0)


async def scored_group(config, texts, problem=None, overlong=None):
    """A text that ends in three dots is cut off. Each has a token for each character."""
    finishes = [FinishReason.LENGTH if t.endswith("...") else FinishReason.STOP for t in texts]
    rollouts = [
        make_rollout(list(t.encode()), finish=f) for t, f in zip(texts, finishes, strict=True)
    ]
    decoder = Texts(zip(rollouts, texts, strict=True))
    async with aclosing_judger(config) as judger:
        problem = problem or make_problem("7")
        assert judger.accepts(problem)
        scorer = Scorer(judger, config, decoder, overlong=overlong, max_tokens=10)
        await score_all(scorer, Group(0, problem, rollouts))
    return rollouts


async def verdicts(cases, config=None):
    """A case is a gold, a response and perhaps a question."""
    async with aclosing_judger(config or c.MathJudger(timeout_s=30)) as judger:
        return [
            (await judger.score([Response(text)], asked(gold, *question)))[0]
            for gold, text, *question in cases
        ]


def asked(gold, question="?"):
    return replace(make_problem(gold), messages=[{"role": "user", "content": question}])

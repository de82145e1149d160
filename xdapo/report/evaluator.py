"""Scores the held-out problems by greedy decoding, on one version of the weights."""

import asyncio
from dataclasses import dataclass

from xdapo.agent.loop import AgentLoop
from xdapo.agent.producer import Judge
from xdapo.engine.protocol import Generator
from xdapo.rollout import Group, Problem, Rollout


@dataclass(frozen=True)
class Evaluator:
    problems: list[Problem]
    engine: Generator
    agent: AgentLoop
    judge: Judge

    async def run(self) -> list[Group]:
        groups = [
            Group(number, problem, [Rollout(seed=0, temperature=0.0)])
            for number, problem in enumerate(self.problems)
        ]
        tasks = [asyncio.create_task(self._answer(group)) for group in groups]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        return groups

    async def _answer(self, group: Group) -> None:
        (rollout,) = group.rollouts
        await self.agent(self.engine, group, rollout)
        await self.judge(group.problem, rollout)

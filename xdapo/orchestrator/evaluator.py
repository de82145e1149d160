"""Scores each evaluation set on one version of the weights, apart from the buffer and its seeds."""

import asyncio
import logging
import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from statistics import fmean

from xdapo.data.sampler import stream
from xdapo.engine.protocol import Generator
from xdapo.envs.agent_loop import AgentLoop
from xdapo.errors import describe
from xdapo.judge.math.plain import plain_number
from xdapo.judge.scorer import Scorer
from xdapo.orchestrator.estimators import interval, majority, pass_at
from xdapo.orchestrator.metrics import response_metrics
from xdapo.orchestrator.samples import Sample, sample_rows
from xdapo.orchestrator.setup import Plan
from xdapo.types import Group, Metrics, Rollout
from xdapo.utils.user_code import UserCalls

_METRICS_S = 600  # for the user's function

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    by_set: dict[str, Metrics]
    samples: list[Sample]
    has_names: bool

    @property
    def metrics(self) -> Metrics:
        """The first set is the headline."""
        row = {f"eval/{key}": value for key, value in next(iter(self.by_set.values())).items()}
        for name, figures in self.by_set.items() if self.has_names else ():
            row |= {f"eval/{name}/{key}": value for key, value in figures.items()}
        return row


class Evaluator:
    def __init__(self, plan: Plan, engine: Generator) -> None:
        self._plan = plan
        self._engine = engine

    async def run(self) -> Evaluation:
        plan, config = self._plan, self._plan.experiment.evaluator
        assert config
        groups = self._draw()
        tasks = []
        for name, sampling in plan.eval_sampling.items():
            agent = plan.agent(sampling)
            judge = Scorer(
                plan.judger, plan.experiment.judger, plan.last_turn_text, None, sampling.max_tokens
            )
            tasks += [
                asyncio.create_task(self._answer(agent, judge, group, rollout))
                for group in groups[name]
                for rollout in group.rollouts
            ]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        by_set, samples = {}, []
        for name, own in groups.items():
            rows = await asyncio.to_thread(self._rows, name, own)
            by_set[name] = score(own) | await self._custom_metrics(rows)
            samples += rows
        return Evaluation(by_set, samples, has_names=bool(config.sets))

    def _draw(self) -> dict[str, list[Group]]:
        """Seeds are the same at every step, so that a change in the score is the model's."""
        experiment, problems = self._plan.experiment, self._plan.corpus.eval_sets
        # Engines serve lower numbers first, and training has none below 0.
        numbers = iter(range(-sum(map(len, problems.values())), 0))
        groups: dict[str, list[Group]] = {name: [] for name in problems}
        for name, config in experiment.eval_sets.items():
            for problem in problems[name]:
                seeds = (stream(experiment.seed, problem.id, n) for n in range(config.samples))
                rollouts = [Rollout(seed, config.temperature) for seed in seeds]
                groups[name].append(Group(next(numbers), problem, rollouts))
        return groups

    async def _answer(
        self, agent: AgentLoop, judge: Scorer, group: Group, rollout: Rollout
    ) -> None:
        while await agent(self._engine, group, rollout):
            pass
        await judge(group.problem, rollout)

    def _rows(self, name: str, groups: list[Group]) -> list[Sample]:
        samples = ((group, rollout, "evaluated") for group in groups for rollout in group.rollouts)
        first = groups[0].number
        rows = sample_rows(self._plan, samples)
        return [row | {"set": name, "group": row["group"] - first} for row in rows]

    async def _custom_metrics(self, rows: list[Sample]) -> Metrics:
        config = self._plan.experiment.evaluator
        if not config or not config.metrics:
            return {}
        try:
            calls = UserCalls("function", 1, _METRICS_S, is_set=False)
            result = await calls.run(config.metrics, ([dict(row) for row in rows],), {})
            if not isinstance(result, Mapping):
                result = {getattr(config.metrics, "__name__", "metric").strip("<>"): result}
            values = {f"custom/{key}": float(value) for key, value in result.items()}
        except Exception as error:
            log.warning("evaluator.metrics failed, and is left out: %s", describe(error))
            return {}
        return {key: value if math.isfinite(value) else None for key, value in values.items()}


def score(groups: list[Group]) -> Metrics:
    """Each problem counts once, whatever number of its responses the judger could judge."""
    k = len(groups[0].rollouts)
    figures = {key[1:]: value for key, value in response_metrics("", groups).items()}
    figures |= {"problems": len(groups), "samples": k}
    if figures["accuracy"] is None:
        return figures
    verdicts = [own for group in groups if (own := [v for _, v in group.verdicts()])]
    marks = [[bool(verdict.correct) for verdict in own] for own in verdicts]
    scores = {"accuracy": [fmean(own) for own in marks]}
    if k > 1:
        for size in sorted({k, *(2**n for n in range(1, k.bit_length()))}):
            scores[f"pass@{size}"] = [pass_at(min(size, len(own)), own) for own in marks]
        if any(verdict.answer is not None for own in verdicts for verdict in own):
            votes = [
                [(_ballot(v.answer), bool(v.correct)) for v in own if v.answer] for own in verdicts
            ]
            scores[f"maj@{k}"] = [majority(own) for own in votes]
    for name, values in scores.items():
        low, high = interval(values)
        figures |= {name: fmean(values), f"{name}_low": low, f"{name}_high": high}
    return figures


def _ballot(answer: str) -> Hashable:
    """Equal numbers vote together. The gold plays no part, or the vote would lean towards it."""
    number = plain_number(answer)
    return "".join(answer.split()) if number is None else number

"""Scores each evaluation set on one version of the weights, apart from the buffer and its seeds."""

import asyncio
import logging
import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from xdapo.config import Experiment
from xdapo.data.sampler import derive_seed
from xdapo.engine.protocol import TokenGenerator
from xdapo.judge.math.plain import plain_number
from xdapo.orchestrator.eval_stats import confidence_interval, majority_at_k, pass_at
from xdapo.orchestrator.metrics import response_metrics
from xdapo.orchestrator.rollout_runner import RolloutRunner
from xdapo.orchestrator.samples import SampleFormatter, SampleRow
from xdapo.types import Group, Metrics, Problem, Rollout
from xdapo.user_code.calls import Limits, UserCalls
from xdapo.user_code.errors import UserCodeError
from xdapo.user_code.worker import Call
from xdapo.utils.tasks import cancel_all

_METRICS_S = 600  # for the user's function

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    """The scores of each evaluation set, and the responses behind them."""

    by_set: dict[str, Metrics]
    samples: list[SampleRow]
    has_names: bool  # whether the config names its sets

    @property
    def by_title(self) -> dict[str, Metrics]:
        """The scores under the titles that the terminal shows."""
        return {name if self.has_names else "eval": row for name, row in self.by_set.items()}

    @property
    def metrics(self) -> Metrics:
        """The scores as `eval/` metrics. The first set's are also the headline, with no name."""
        row = {f"eval/{key}": value for key, value in next(iter(self.by_set.values())).items()}
        if self.has_names:
            for name, figures in self.by_set.items():
                row |= {f"eval/{name}/{key}": value for key, value in figures.items()}
        return row


class Evaluator:
    """Generates and judges responses to the held-out problems, and sums them up by set."""

    def __init__(
        self,
        experiment: Experiment,
        problems: dict[str, list[Problem]],
        build_runner: Callable[[str], RolloutRunner],
        sample_formatter: SampleFormatter,
    ) -> None:
        """`problems` are by set, and `build_runner` gives a runner with a set's sampling."""
        self._config = experiment.evaluator
        self._sets = experiment.eval_sets
        self._seed = experiment.seed
        self._has_rewards = experiment.has_rewards
        self._problems = problems
        self._build_runner = build_runner
        self._sample_formatter = sample_formatter
        self._runners: dict[str, RolloutRunner] = {}

    async def run(self, engine: TokenGenerator, step: int = 0) -> Evaluation:
        """Evaluates the weights that the engine holds, which are those after `step`."""
        assert self._config
        groups = self._draw()
        self._runners = {name: self._build_runner(name) for name in self._sets}
        tasks = [
            asyncio.create_task(_complete(runner, engine, group, step))
            for name, runner in self._runners.items()
            for group in groups[name]
        ]
        try:
            await asyncio.gather(*tasks)
        finally:
            await cancel_all(*tasks)

        by_set, samples = {}, []
        for name, set_groups in groups.items():
            rows = await asyncio.to_thread(self._rows, name, set_groups)
            by_set[name] = score(set_groups) | await self._custom_metrics(rows)
            if not self._has_rewards:  # so no step is the best, either
                by_set[name]["reward"] = None
            samples += rows
        return Evaluation(by_set, samples, has_names=bool(self._config.sets))

    def describe_progress(self) -> str:
        """Says how far the running evaluation has come, for a line of progress."""
        num_finished = sum(runner.num_finished for runner in self._runners.values())
        total = sum(len(self._problems[n]) * config.samples for n, config in self._sets.items())
        return f"{num_finished} of {total} responses finished"

    def _draw(self) -> dict[str, list[Group]]:
        """Returns each set's empty groups. Their seeds never change, so only the model does."""
        # Engines serve lower numbers first, and training has none below 0.
        numbers = iter(range(-sum(map(len, self._problems.values())), 0))
        groups: dict[str, list[Group]] = {name: [] for name in self._problems}
        for name, config in self._sets.items():
            for problem in self._problems[name]:
                seeds = (derive_seed(self._seed, problem.id, n) for n in range(config.samples))
                rollouts = [Rollout(seed, config.temperature) for seed in seeds]
                groups[name].append(Group(next(numbers), problem, rollouts))
        return groups

    def _rows(self, name: str, groups: list[Group]) -> list[SampleRow]:
        samples = ((group, rollout, "evaluated") for group in groups for rollout in group.rollouts)
        first = groups[0].number
        rows = self._sample_formatter.rows(samples)
        return [row | {"set": name, "group": row["group"] - first} for row in rows]

    async def _custom_metrics(self, rows: list[SampleRow]) -> Metrics:
        """Calls the user's `evaluator.metrics`. Its failure is a warning, and ends no run."""
        config = self._config
        if not config or not config.metrics:
            return {}
        calls = UserCalls([config.metrics], Limits(None, workers=1, timeout_s=_METRICS_S))
        name = getattr(config.metrics, "__name__", "metric").strip("<>")

        def as_metrics(result: Any) -> dict[str, float]:
            by_name = result if isinstance(result, Mapping) else {name: result}
            return {f"custom/{key}": float(value) for key, value in by_name.items()}

        try:
            values = await calls.run(Call((rows,), convert=as_metrics))
        except UserCodeError as error:
            log.warning("evaluator.metrics failed, and is left out: %s", error)
            return {}
        finally:
            await calls.close()
        return {key: value if math.isfinite(value) else None for key, value in values.items()}


async def _complete(runner: RolloutRunner, engine: TokenGenerator, group: Group, step: int) -> None:
    runs = (runner.run(engine, group, rollout, lambda: step) for rollout in group.rollouts)
    tasks = [asyncio.create_task(run) for run in runs]
    try:
        await asyncio.gather(*tasks)
    finally:
        await cancel_all(*tasks)
    await runner.finish_group(group, step)


def score(groups: list[Group]) -> Metrics:
    """Returns a set's scores. A problem counts once, however many of its responses were judged."""
    k = len(groups[0].rollouts)
    figures = response_metrics(groups)
    figures |= {"problems": len(groups), "samples": k}
    if figures["accuracy"] is None:
        return figures
    verdicts = [[v for _, v in group.verdicts()] for group in groups if group.verdicts()]
    marks = [[bool(verdict.correct) for verdict in siblings] for siblings in verdicts]
    scores = {"accuracy": [fmean(siblings) for siblings in marks]}
    if k > 1:
        for size in sorted({k, *(2**n for n in range(1, k.bit_length()))}):
            scores[f"pass@{size}"] = [
                pass_at(min(size, len(siblings)), siblings) for siblings in marks
            ]
        if any(verdict.answer is not None for siblings in verdicts for verdict in siblings):
            votes = [
                [(_vote_key(v.answer), bool(v.correct)) for v in siblings if v.answer]
                for siblings in verdicts
            ]
            scores[f"maj@{k}"] = [majority_at_k(siblings) for siblings in votes]
    for name, values in scores.items():
        low, high = confidence_interval(values)
        figures |= {name: fmean(values), f"{name}_low": low, f"{name}_high": high}
    return figures


def _vote_key(answer: str) -> Hashable:
    """Returns what an answer votes for in maj@k, where equal numbers count as one answer.

    The gold plays no part, or the vote would lean towards it.
    """
    number = plain_number(answer)
    return "".join(answer.split()) if number is None else number

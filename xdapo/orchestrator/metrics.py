"""Computes the figures of a step's and an evaluation's responses. docs/runs.md describes each."""

import time
from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean

import numpy as np

from xdapo.orchestrator.buffer.replay import StepRecord
from xdapo.types import Fate, FilterResult, FinishReason, Group, Metrics, Rollout


def _mean(values: Iterable[float]) -> float | None:
    values = list(values)
    return fmean(values) if values else None


def response_metrics(groups: list[Group]) -> Metrics:
    """Returns the means over the groups' responses, which training and evaluation both report."""
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    verdicts = [rollout.verdict for rollout in rollouts if rollout.verdict]
    marks = [verdict.correct for verdict in verdicts if verdict.correct is not None]
    if marks and all(rollout.outcome for rollout in rollouts if rollout.verdict):
        marks = [bool(verdict.correct) for verdict in verdicts]  # a game may mark only its wins
    return {
        "accuracy": _mean(marks) if len(marks) == len(verdicts) else None,
        "reward": _mean(verdict.reward for verdict in verdicts),
        "mean_tokens": _mean(rollout.length for rollout in rollouts),
        "cut_off": _mean(rollout.finish is FinishReason.LENGTH for rollout in rollouts),
        "no_answer": _mean(verdict.answer == "" for verdict in verdicts),
        "judger_errors": len(rollouts) - len(verdicts),
    }


def _part_means(groups: list[Group]) -> dict[str, float]:
    """Returns each reward part's mean, over the responses that have that part."""
    verdicts = [verdict for group in groups for _, verdict in group.verdicts()]
    values = defaultdict(list)
    for verdict in verdicts:
        for name, value in verdict.parts.items():
            values[name].append(value)
    # A verdict leaves out the scorer's own parts where they are zero.
    return {
        name: sum(part) / len(verdicts if name in ("overlong", "progress") else part)
        for name, part in sorted(values.items())
    }


def buffer_metrics(record: StepRecord, version: int) -> Metrics:
    """Returns the metrics of a step's rollouts. `version` is that of the weights it began with."""
    by_fate = {
        fate: [r for s in record.settled for r in s.group.rollouts if s.fate_of(r) is fate]
        for fate in Fate
    }
    trained = by_fate[Fate.TRAINED]
    ages = [version - (rollout.oldest_version or 0) for rollout in trained]
    prompts = (r.prompt(group.problem).ids for group in record.judged for r in group.rollouts)
    sequences = [sequence for rollout in trained for sequence in rollout.sequences]
    return {
        **{f"rollout/{key}": value for key, value in response_metrics(record.judged).items()},
        **{f"rollout/parts/{name}": mean for name, mean in _part_means(record.judged).items()},
        "rollout/prompt_tokens": _mean(map(len, prompts)),
        "rollout/groups_judged": len(record.judged),
        "rollout/groups_kept": record.outcomes[FilterResult.KEPT],
        "rollout/resumed": sum(map(_has_several_versions, trained)),
        "rollout/bad_logprobs": sum(int((~np.isfinite(s.logprobs)).sum()) for s in sequences),
        "length/trained_mean": _mean(rollout.length for rollout in trained),
        "length/expired_mean": _mean(rollout.length for rollout in by_fate[Fate.EXPIRED]),
        "staleness/max": max(ages, default=None),
        "staleness/mean": _mean(ages),
        "train/groups": sum(settled.fate is Fate.TRAINED for settled in record.settled),
    }


def _has_several_versions(rollout: Rollout) -> bool:
    return len({version for s in rollout.sequences for version, _ in s.versions}) > 1


class StepTimer:
    """Splits a step's duration into the `time/` metrics of its phases."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._phases: dict[str, float] = {}
        self._last = time.perf_counter()

    def lap(self, metric: str) -> None:
        """Ends a phase, and records its duration under that name."""
        now = time.perf_counter()
        self._phases[metric], self._last = now - self._last, now

    def metrics(self) -> Metrics:
        return {**self._phases, "time/step_s": sum(self._phases.values())}

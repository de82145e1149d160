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


def _weighted_mean(values: Iterable[tuple[float, float]]) -> float | None:
    """Returns the mean of (value, weight) pairs, or None if there are none."""
    pairs = list(values)
    return fmean(*zip(*pairs, strict=True)) if pairs else None


def _weighted_rollouts(groups: list[Group]) -> list[tuple[Rollout, float]]:
    """Returns each rollout with the inverse chance of its draw, which makes up for resting."""
    return [(rollout, 1 / group.chance) for group in groups for rollout in group.rollouts]


def response_metrics(groups: list[Group]) -> Metrics:
    """Returns the means over the groups' responses, which training and evaluation both report."""
    rollouts = _weighted_rollouts(groups)
    verdicts = [(rollout.verdict, weight) for rollout, weight in rollouts if rollout.verdict]
    marks = [(v.correct, weight) for v, weight in verdicts if v.correct is not None]
    if marks and all(rollout.outcome for rollout, _ in rollouts if rollout.verdict):
        marks = [(bool(v.correct), weight) for v, weight in verdicts]  # a game may mark only wins
    return {
        "accuracy": _weighted_mean(marks) if len(marks) == len(verdicts) else None,
        "reward": _weighted_mean((v.reward, weight) for v, weight in verdicts),
        "mean_tokens": _weighted_mean((r.length, weight) for r, weight in rollouts),
        "cut_off": _weighted_mean((r.finish is FinishReason.LENGTH, w) for r, w in rollouts),
        "no_answer": _weighted_mean((v.answer == "", weight) for v, weight in verdicts),
        "judger_errors": len(rollouts) - len(verdicts),
    }


def _part_means(groups: list[Group]) -> Metrics:
    """Returns each reward part's mean, over the responses that have that part."""
    verdicts = [(r.verdict, weight) for r, weight in _weighted_rollouts(groups) if r.verdict]
    values = defaultdict(list)
    for verdict, weight in verdicts:
        for name, value in verdict.parts.items():
            values[name].append((value, weight))
    # A verdict leaves out the scorer's own parts where they are zero.
    for name in values.keys() & {"overlong", "progress"}:
        values[name] = [(verdict.parts.get(name, 0.0), weight) for verdict, weight in verdicts]
    return {name: _weighted_mean(part) for name, part in sorted(values.items())}


def resting_metrics(record: StepRecord) -> Metrics:
    """Returns the turns that rested, and an estimate of the generated tokens that this saved.

    A group that was drawn with chance p stands for 1 / p groups of a run without resting.
    """
    judged, saving = record.judged, None
    kept = [group for group in judged if group.filter_result is FilterResult.KEPT]
    if kept and (tokens := sum(group.tokens for group in judged)):
        without = sum(g.tokens / g.chance for g in judged) / sum(1 / g.chance for g in kept)
        saving = without / (tokens / len(kept))
    return {"rollout/rested": record.rested, "rollout/rest_saving": saving}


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

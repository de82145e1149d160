"""Predicts what resting saves, by running the real sampler and filter over several epochs."""

from dataclasses import dataclass

from xdapo.config import Experiment
from xdapo.data.sampler import ProblemSampler
from xdapo.errors import InputError
from xdapo.orchestrator.buffer.filtering import classify
from xdapo.simulate.workload import Workload, judged_group
from xdapo.types import FilterResult, Group, Problem


@dataclass(frozen=True)
class RestingForecast:
    """Says what resting saves from the second epoch on, and holds the sampler that it ends with."""

    saving: float  # the generated tokens for each kept group: without resting, over those with it
    rested: float  # the fraction of turns
    sampler: ProblemSampler


@dataclass
class _Counts:
    tokens: int = 0
    drawn: int = 0
    kept: int = 0


def forecast_resting(
    experiment: Experiment, workload: Workload, num_problems: int, epochs: int
) -> RestingForecast:
    """Simulates the same problems with and without resting. The model does not learn."""
    problems = [Problem(str(number), [], "") for number in range(num_problems)]
    plain, resting = (
        ProblemSampler(problems, experiment.sampler, experiment.seed, None, rests=rests)
        for rests in (False, True)
    )
    counted = range(num_problems, epochs * num_problems)
    plain.drawn = counted.start  # it has nothing to learn from the first epoch
    without, with_ = (_count(experiment, workload, each, counted) for each in (plain, resting))
    if not (without.kept and with_.kept):
        raise InputError("the filter keeps no simulated group, so resting has nothing to save for")
    saving = (without.tokens / without.kept) / (with_.tokens / with_.kept)
    return RestingForecast(saving, 1 - with_.drawn / without.drawn, resting)


def _count(
    experiment: Experiment, workload: Workload, sampler: ProblemSampler, counted: range
) -> _Counts:
    """Draws up to the last of these turns. As in a run, the sampler learns only between steps."""
    counts, steps, kept_in_step = _Counts(), 0, 0
    judged: list[Group] = []
    while (draw := sampler.draw()).number < counted.stop:
        responses = workload.limited_responses(experiment, draw, attempt=0)
        group = judged_group(experiment, draw, responses)
        group.filter_result = classify(group, experiment.applied_filter)
        is_kept = group.filter_result is FilterResult.KEPT
        if group.number in counted:
            counts.tokens += sum(length for length, _ in responses)
            counts.drawn += 1
            counts.kept += is_kept
        judged.append(group)
        kept_in_step += is_kept
        if kept_in_step == experiment.sampler.prompts:
            steps += 1
            sampler.observe(judged, steps)
            judged, kept_in_step = [], 0
    return counts

"""Stands in for the model: gives each simulated response a length and a verdict."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from xdapo.config import Experiment
from xdapo.judge.scorer import overlong_penalty
from xdapo.monitor.pass_rates import Attempts
from xdapo.types import FinishReason, Group, Rollout, Verdict

Response = tuple[int, Verdict]  # its tokens and verdict, before any limit or overlong penalty

_RIGHT, _WRONG = Verdict(1.0, True), Verdict(-1.0, False)
_MEDIAN_TOKENS, _SPREAD_BETWEEN, _SPREAD_WITHIN = 1490, 0.7, 0.5
_MIXED_FRACTION = 0.46  # of groups, which have both right and wrong responses
_LEAST_VARIANCE = 0.01  # of fitted pass rates, as a fraction of the most that their mean allows


@dataclass(frozen=True)
class Workload:
    """A distribution of groups, from which the simulator draws responses."""

    prompt_tokens: int
    # Given one random stream for the problem, one for this attempt at it, and a count.
    responses: Callable[[random.Random, random.Random, int], list[Response]]
    cut_at: int | None = None  # the limit at which some of a run's responses were cut off

    def limited_responses(
        self, experiment: Experiment, draw: Group, attempt: int
    ) -> list[Response]:
        """Returns one attempt at a draw, as the config would cut and score it.

        It is the same at every call. A problem with no id is a new one in each draw.
        """
        seed, samples = experiment.seed, experiment.sampler.samples
        problem = random.Random(f"{seed} {draw.problem.id or draw.number}")
        responses = self.responses(
            problem, random.Random(f"{seed} {draw.number} {attempt}"), samples
        )
        return [_apply_limit(experiment, *response) for response in responses]


def _apply_limit(experiment: Experiment, length: int, verdict: Verdict) -> Response:
    """Cuts a response at `max_tokens`, and applies the cut-off rule and overlong penalty."""
    limit = experiment.sampler.max_tokens
    if length > limit and experiment.judging.cut_off == "wrong":
        verdict = _WRONG
    if penalty := overlong_penalty(experiment.overlong, min(length, limit), limit):
        verdict = replace(verdict, reward=verdict.reward + penalty)
    return min(length, limit), verdict


def finish_reason(experiment: Experiment, length: int) -> FinishReason:
    return FinishReason.LENGTH if length == experiment.sampler.max_tokens else FinishReason.STOP


def judged_group(experiment: Experiment, draw: Group, responses: list[Response]) -> Group:
    """Returns a draw with these verdicts and no tokens, which is all that the filter reads."""
    rollouts = [
        Rollout(0, 1.0, finish=finish_reason(experiment, length), verdict=verdict)
        for length, verdict in responses
    ]
    return Group(draw.number, draw.problem, rollouts)


def long_tailed() -> Workload:
    """Returns the default workload, whose lengths are lognormal between and within groups."""

    def responses(problem: random.Random, attempt: random.Random, count: int) -> list[Response]:
        typical = _MEDIAN_TOKENS * problem.lognormvariate(0, _SPREAD_BETWEEN)
        right = count // 2 if problem.random() < _MIXED_FRACTION else 0
        lengths = (typical * attempt.lognormvariate(0, _SPREAD_WITHIN) for _ in range(count))
        return [(round(n) or 1, _RIGHT if i < right else _WRONG) for i, n in enumerate(lengths)]

    return Workload(200, responses)


def like_samples(samples: Iterable[dict[str, Any]], prompt_tokens: int) -> Workload:
    """Returns a workload that draws each problem from the groups of a run's saved samples.

    Responses repeat only if more are asked for than the group had.
    """
    by_group, cut_at = defaultdict(list), None
    for row in samples:
        if row["fate"] in ("trained", "filtered"):
            reward = round(row["reward"] - row["parts"].pop("overlong", 0), 9)
            verdict = Verdict(reward, row["correct"], row["parts"], row["answer"])
            if row["finish"] == "length":
                cut_at = row["tokens"]
            by_group[row["group"]].append((row["tokens"], verdict))
    groups = list(by_group.values())

    def responses(problem: random.Random, attempt: random.Random, count: int) -> list[Response]:
        group = problem.choice(groups)
        return group * (count // len(group)) + attempt.sample(group, count % len(group))

    return Workload(prompt_tokens, responses, cut_at)


def with_pass_rates(workload: Workload, alpha: float, beta: float) -> Workload:
    """Returns a workload of the same lengths, whose problems have pass rates from this Beta."""

    def responses(problem: random.Random, attempt: random.Random, count: int) -> list[Response]:
        rate = problem.betavariate(alpha, beta)
        lengths = [length for length, _ in workload.responses(problem, attempt, count)]
        return [(length, _RIGHT if attempt.random() < rate else _WRONG) for length in lengths]

    return replace(workload, responses=responses)


def fit_pass_rates(problems: Iterable[Attempts]) -> tuple[float, float] | None:
    """Returns the Beta distribution that has the mean and variance of these problems' pass rates.

    It returns None if they hold too little to tell, as when every response is wrong.
    """
    counts = [attempts for attempts in problems if attempts.total > 1]
    if not any(0 < right < total for right, total in counts):
        return None
    mean = fmean(right / total for right, total in counts)
    # The chance that two different responses are both right, which has no sampling noise in it.
    both = fmean(right * (right - 1) / (total * (total - 1)) for right, total in counts)
    variance = max(both - mean**2, _LEAST_VARIANCE * mean * (1 - mean))
    size = mean * (1 - mean) / variance - 1
    return mean * size, (1 - mean) * size

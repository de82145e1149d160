"""Stands in for the model: gives each simulated response a length and a verdict."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from xdapo.types import Verdict

Response = tuple[int, Verdict]  # its tokens and verdict, before any limit or overlong penalty

_RIGHT, _WRONG = Verdict(1.0, True), Verdict(-1.0, False)
_MEDIAN_TOKENS, _SPREAD_BETWEEN, _SPREAD_WITHIN = 1490, 0.7, 0.5
_MIXED_FRACTION = 0.46  # of groups, which have both right and wrong responses


@dataclass(frozen=True)
class Workload:
    """A distribution of groups, from which the simulator draws responses."""

    prompt_tokens: int
    # Given one random stream for the problem, one for this attempt at it, and a count.
    responses: Callable[[random.Random, random.Random, int], list[Response]]
    cut_at: int | None = None  # the limit at which some of a run's responses were cut off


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

"""The groups that a simulated model writes: how long each response is, and its verdict."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from xdapo.types import Verdict

Response = tuple[int, Verdict]  # before any limit or overlong penalty

_RIGHT, _WRONG = Verdict(1.0, True), Verdict(-1.0, False)
_MEDIAN_TOKENS, _SPREAD_BETWEEN, _SPREAD_WITHIN = 1490, 0.7, 0.5
_MIXED_SHARE = 0.46


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int
    # Given one random stream for the problem, one for this attempt at it, and a count.
    responses: Callable[[random.Random, random.Random, int], list[Response]]
    cut_at: int | None = None  # the limit at which some of a run's responses were cut off


def long_tailed() -> Workload:
    def responses(problem: random.Random, attempt: random.Random, count: int) -> list[Response]:
        typical = _MEDIAN_TOKENS * problem.lognormvariate(0, _SPREAD_BETWEEN)
        right = count // 2 if problem.random() < _MIXED_SHARE else 0
        lengths = (typical * attempt.lognormvariate(0, _SPREAD_WITHIN) for _ in range(count))
        return [(round(n) or 1, _RIGHT if i < right else _WRONG) for i, n in enumerate(lengths)]

    return Workload(200, responses)


def like_samples(samples: Iterable[dict[str, Any]], prompt_tokens: int) -> Workload:
    """Each problem is one of a run's groups. Responses repeat only if more are asked for."""
    by_group, cut_at = defaultdict(list), None
    for row in samples:
        if row["fate"] in ("trained", "filtered"):
            reward = round(row["reward"] - row["parts"].pop("overlong", 0), 9)
            verdict = Verdict(reward, row["correct"], row["parts"], row["answer"])
            cut_at = row["tokens"] if row["finish"] == "length" else cut_at
            by_group[row["group"]].append((row["tokens"], verdict))
    groups = list(by_group.values())

    def responses(problem: random.Random, attempt: random.Random, count: int) -> list[Response]:
        own = problem.choice(groups)
        return own * (count // len(own)) + attempt.sample(own, count % len(own))

    return Workload(prompt_tokens, responses, cut_at)

"""Scores of one problem from its k responses, and an interval for their mean over problems."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import NormalDist, fmean, pvariance

_Z = NormalDist().inv_cdf(0.975)


def pass_at(k: int, marks: Sequence[bool]) -> float:
    """The chance that k of these responses, drawn without replacement, hold a right one."""
    return 1 - math.comb(len(marks) - sum(marks), k) / math.comb(len(marks), k)


def majority(votes: Sequence[tuple[Hashable, bool]]) -> float:
    """Whether the commonest answer is right; on a tie, the share of the tied ones that are."""
    marks = defaultdict(list)
    for answer, correct in votes:
        marks[answer].append(correct)
    most = max(map(len, marks.values()), default=0)
    return fmean([fmean(own) for own in marks.values() if len(own) == most] or [0])


def interval(scores: Sequence[float]) -> tuple[float, float]:
    """Wilson's at 95%, for as many 0-or-1 problems as would give the mean the same variance."""
    # A small sample may lack the rare problems that hold most of the variance, so add the extremes.
    mean, padded = fmean(scores), [*scores, 0.0, 1.0]
    count = len(scores) * fmean(padded) * (1 - fmean(padded)) / pvariance(padded)
    pull = _Z**2 / count
    middle = (mean + pull / 2) / (1 + pull)
    reach = math.sqrt(pull * mean * (1 - mean) + pull**2 / 4) / (1 + pull)
    return max(0.0, min(mean, middle - reach)), min(1.0, max(mean, middle + reach))

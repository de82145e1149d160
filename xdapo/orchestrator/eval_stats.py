"""Evaluation statistics: pass@k, maj@k, and a confidence interval for a mean over problems."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import NormalDist, fmean, pvariance

_Z = NormalDist().inv_cdf(0.975)


def pass_at(k: int, correct: Sequence[bool]) -> float:
    """Returns pass@k: the chance that k responses, drawn without replacement, hold a right one."""
    return 1 - math.comb(len(correct) - sum(correct), k) / math.comb(len(correct), k)


def majority_at_k(votes: Sequence[tuple[Hashable, bool]]) -> float:
    """Returns 1 if the commonest answer is right, else 0; on a tie, the mean over those tied.

    Each vote is a response's answer, and whether that response was judged right.
    """
    by_answer = defaultdict(list)
    for answer, correct in votes:
        by_answer[answer].append(correct)
    if not by_answer:
        return 0.0
    most = max(map(len, by_answer.values()))
    return fmean(fmean(correct) for correct in by_answer.values() if len(correct) == most)


def confidence_interval(scores: Sequence[float]) -> tuple[float, float]:
    """Returns a 95% confidence interval for the mean of per-problem scores in [0, 1].

    It is Wilson's, for as many 0-or-1 problems as would give the mean the same variance.
    """
    # A small sample may lack the rare problems that hold most of the variance, so add the extremes.
    mean, padded = fmean(scores), [*scores, 0.0, 1.0]
    effective_count = len(scores) * fmean(padded) * (1 - fmean(padded)) / pvariance(padded)
    shrinkage = _Z**2 / effective_count
    centre = (mean + shrinkage / 2) / (1 + shrinkage)
    half_width = math.sqrt(shrinkage * mean * (1 - mean) + shrinkage**2 / 4) / (1 + shrinkage)
    return max(0.0, min(mean, centre - half_width)), min(1.0, max(mean, centre + half_width))

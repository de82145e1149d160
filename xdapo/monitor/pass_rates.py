"""Counts how often each problem of a run was solved, from its saved samples."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple


class Attempts(NamedTuple):
    """Counts a problem's responses that were judged right or wrong, and the right ones."""

    right: int = 0
    total: int = 0


def count_attempts(samples: Iterable[dict[str, Any]]) -> dict[str, Attempts]:
    """Returns the counts by problem id. Expired groups are left out, as only short ones finish."""
    counts: defaultdict[str, Attempts] = defaultdict(Attempts)
    for row in samples:
        if row["fate"] in ("trained", "filtered") and row["correct"] is not None:
            right, total = counts[row["problem_id"]]
            counts[row["problem_id"]] = Attempts(right + row["correct"], total + 1)
    return dict(counts)

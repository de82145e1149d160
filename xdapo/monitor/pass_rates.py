"""Counts how often each problem of a run was solved, from its saved samples."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple


class Attempts(NamedTuple):
    """Counts a problem's responses that were judged right or wrong, and the right ones."""

    right: int = 0
    total: int = 0


def count_attempts(samples: Iterable[dict[str, Any]]) -> dict[str, Attempts]:
    """Returns the counts by problem id. Expired groups are left out, as only short ones finish.

    A game may mark only its wins. Otherwise a problem needs all of its responses marked.
    """
    counts: defaultdict[str, Attempts] = defaultdict(Attempts)
    unmarked, marks_wins = set(), False
    for row in samples:
        if row.get("fate") in ("trained", "filtered") and row["reward"] is not None:
            key, is_right = row["problem_id"], bool(row["correct"])
            counts[key] = Attempts(counts[key].right + is_right, counts[key].total + 1)
            marks_wins |= is_right and "turns" in row
            if row["correct"] is None:
                unmarked.add(key)
    return {key: count for key, count in counts.items() if marks_wins or key not in unmarked}

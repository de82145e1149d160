"""Finds the accuracies in a run's metrics that measure nothing.

Under a judger that gives only rewards, older runs still recorded an accuracy of 0 for a step whose
responses were all cut off.
"""

import re

from xdapo.monitor.dashboard.reader import Row, RunReader
from xdapo.monitor.metrics import has_accuracy

NEEDS_CORRECTNESS = re.compile(r"accuracy|pass@|maj@")  # matches the start of a figure's name
_REWARD = re.compile(r"(rollout/|eval/(?:(?!custom/)[^/]+/)?)reward")


def reward_only_prefixes(reader: RunReader) -> set[str]:
    """Returns the prefixes, such as "rollout/" or "eval/aime/", that have only rewards."""

    def find() -> set[str]:
        rows = reader.metrics()
        prefixes = {match[1] for key in set().union(*rows) if (match := _REWARD.fullmatch(key))}
        never_right = {p for p in prefixes if not any(row.get(f"{p}accuracy") for row in rows)}
        found = {prefix for prefix in never_right if not has_accuracy(rows, prefix)}
        if found:  # responses that were always cut off say nothing of the judger, but these do
            found |= {prefix for prefix in never_right if _is_always_cut_off(rows, prefix)}
        return found

    return reader.cached("metrics.jsonl", "reward only", find)


def _is_always_cut_off(rows: list[Row], prefix: str) -> bool:
    return all(row.get(f"{prefix}cut_off") == 1 for row in rows if f"{prefix}reward" in row)


def is_false_accuracy(key: str, reward_only: set[str]) -> bool:
    """Returns whether a metric needs right and wrong answers under a prefix that has none."""
    prefix, _, figure = key.rpartition("/")
    return f"{prefix}/" in reward_only and bool(NEEDS_CORRECTNESS.match(figure))

"""Questions about the stored rows of metrics.jsonl. docs/runs.md describes each metric."""

import re
from collections.abc import Iterable, Mapping
from typing import Any


def is_training_row(row: Mapping[str, Any]) -> bool:
    """Returns whether a row of metrics.jsonl records a trained step.

    The first row of a run or a fork may hold only the evaluation of its starting weights.
    """
    return "time/step_s" in row


def has_evaluation(row: Mapping[str, Any]) -> bool:
    """Returns whether a row of metrics.jsonl holds the results of an evaluation."""
    return "eval/reward" in row


def set_prefixes(rows: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """Returns the prefix of each evaluation set's metrics, such as "eval/aime/", by set name.

    The keys directly under `eval/` count as a set, "default", only if no set has a name.
    """
    keys = dict.fromkeys(key for row in rows for key in row if key.startswith("eval/"))
    matches = (re.fullmatch(r"eval/(?!custom/)([^/]+)/mean_tokens", key) for key in keys)
    return {match[1]: f"eval/{match[1]}/" for match in matches if match} or {"default": "eval/"}


def has_accuracy(rows: Iterable[Mapping[str, Any]], prefix: str) -> bool:
    """Returns whether every judged row has an accuracy under `prefix`, such as "eval/".

    One row is not enough: under a judger that gives only rewards, a row still has an accuracy when
    all of its responses are cut off.
    """
    judged = (row for row in rows if row.get(f"{prefix}reward") is not None)
    return all(row.get(f"{prefix}accuracy") is not None for row in judged)


def eval_scores(rows: list[dict[str, Any]]) -> dict[int, float]:
    """Returns each evaluation's score by step: the accuracy if all have one, else the reward."""
    key = "eval/accuracy" if has_accuracy(rows, "eval/") else "eval/reward"
    return {row["step"]: row[key] for row in rows if row.get(key) is not None}

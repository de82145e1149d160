"""Turns the rows of `samples/` into what the page shows: a list's entry, or a whole response."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise

from xdapo.checkpoint.folder import path_of
from xdapo.monitor.dashboard.reader import Row, RunReader, number

_PREVIEW, _OPENING = 120, 40  # characters
_LISTED = ("problem_id", "group", "correct", "fate", "finish", "tokens")
_SHOWN = (*_LISTED, "problem", "gold", "answer", "parts", "error")


def list_entries(lines: Iterable[tuple[int, Row]]) -> list[Row]:
    """Returns a short entry for each response. Each line is a byte offset and the row there."""
    entries = [_entry(offset, row) for offset, row in lines]
    short = previews(entry["problem"] for entry in entries)
    for entry in entries:
        entry["problem"] = short[entry["problem"]]
    return entries


def previews(problems: Iterable[str]) -> dict[str, str]:
    """Returns a short preview of each problem, without an instruction that others share.

    A file may mix several instructions, so problems are grouped by their opening first.
    """
    alike = defaultdict(list)
    for problem in set(problems):
        alike[problem[:_OPENING]].append(problem)
    short: dict[str, str] = {}
    for texts in alike.values():
        shared = os.path.commonprefix(texts) if len(texts) > 1 else ""  # noqa: RUF071 (no paths)
        cut = len(re.sub(r"\S{1,20}\Z", "", shared))  # at most 20: some scripts have no spaces
        ellipsis = "… " if cut else ""
        short |= {text: (ellipsis + text[cut:])[:_PREVIEW] for text in texts}
    return short


def _entry(offset: int, row: Row) -> Row:
    answer, error = row.get("answer"), row.get("error")
    said = (turn["text"] for turn in _turns(row) if turn["role"] == "assistant")
    response = next(filter(None, said), None) or str(row.get("response", ""))
    if not response and error is not None:
        response = f"({error})"
    return {
        **{key: row.get(key) for key in _LISTED},
        "offset": offset,
        "set": str(row.get("set", "default")),
        "reward": number(row.get("reward")),
        "problem": str(row.get("problem", "")),
        "response": response.lstrip()[:_PREVIEW],
        "answer": None if answer is None else str(answer)[:_PREVIEW],
        "failed": error is not None,
    }


def sample(reader: RunReader, file: str, offset: int) -> Row | None:
    """Returns the response whose line starts at that byte offset, or None if none does."""
    found = next(reader.lines(path_of(file), offset), None)
    return in_full(found[1]) if found and found[0] == offset else None


def in_full(row: Row) -> Row:
    """Returns what the page shows of a saved response when it is opened."""
    shown = {key: row.get(key) for key in _SHOWN} | {"reward": number(row.get("reward"))}
    if turns := _turns(row):
        return shown | {"turns": turns, "stretches": []}
    return shown | {"stretches": _stretches(row)}


def texts_of(row: Row) -> list[str]:
    """Returns the texts that a search reads: the problem, and the response or each of its turns."""
    response = [turn["text"] for turn in _turns(row)] or [str(row.get("response", ""))]
    return [str(row.get("problem", "")), *response]


def _turns(row: Row) -> list[Row]:
    """Returns an episode's turns. Runs of format 2 did not store them."""
    turns = row.get("conversation")
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        return []
    return [
        {
            "role": str(turn.get("role")),
            "text": str(turn.get("content") or ""),
            "reward": number(turn.get("reward")),
            "sequence": number(turn.get("sequence")) or 0,
        }
        for turn in turns
    ]


def _stretches(row: Row) -> list[Row]:
    """Cuts a response where the weight version changed. Format 1 did not record those places."""
    text, versions = str(row.get("response", "")), row.get("versions") or []
    try:
        cuts = [0, *row.get("version_starts", [0])[1:], len(text)]
        pieces = zip(versions, pairwise(cuts), strict=True)
        return [{"versions": [version], "text": text[a:b]} for version, (a, b) in pieces]
    except (TypeError, ValueError):
        return [{"versions": versions if isinstance(versions, list) else [], "text": text}]

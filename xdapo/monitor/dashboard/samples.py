"""Serves saved responses: a file's list, one in full, and the grid of evaluation problems."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import partial
from itertools import pairwise
from statistics import fmean
from typing import Any

from xdapo.checkpoint.folder import path_of, sample_file
from xdapo.monitor.dashboard.accuracy import reward_only_prefixes
from xdapo.monitor.dashboard.reader import Row, RunReader, number

_MAX_COLUMNS, _MAX_PROBLEMS = 32, 1000  # of a grid
_FEW_COLUMNS = 4
_KINDS = ("lost", "learnt", "unsolved", "solved", "no verdict")
_PREVIEW, _OPENING = 120, 40  # characters
_LISTED = ("problem_id", "correct", "fate", "finish", "tokens")
_SHOWN = (*_LISTED, "problem", "gold", "answer", "parts", "error", "group")


def listing(reader: RunReader, file: str) -> Row:
    """Returns a short entry for each response in a file of samples, such as "step-000001"."""
    rows = [_listed(offset, row) for offset, row in reader.lines(path_of(file))]
    previews = _previews(row["problem"] for row in rows)
    for row in rows:
        row["problem"] = previews[row["problem"]]
    return {"rows": rows, "total": len(rows)}


def _previews(problems: Iterable[str]) -> dict[str, str]:
    """Returns a short preview of each problem, without an instruction that others share.

    A file may mix several instructions, so problems are grouped by their opening first.
    """
    alike = defaultdict(list)
    for problem in set(problems):
        alike[problem[:_OPENING]].append(problem)
    previews: dict[str, str] = {}
    for texts in alike.values():
        shared = os.path.commonprefix(texts) if len(texts) > 1 else ""  # noqa: RUF071 (no paths)
        cut = len(re.sub(r"\S{1,20}\Z", "", shared))  # at most 20: some scripts have no spaces
        ellipsis = "… " if cut else ""
        previews |= {text: (ellipsis + text[cut:])[:_PREVIEW] for text in texts}
    return previews


def _listed(offset: int, row: Row) -> Row:
    answer = row.get("answer")
    return {
        **{key: row.get(key) for key in _LISTED},
        "offset": offset,
        "set": str(row.get("set", "default")),
        "reward": number(row.get("reward")),
        "problem": str(row.get("problem", "")),
        "answer": None if answer is None else str(answer)[:_PREVIEW],
        "failed": row.get("error") is not None,
    }


def sample(reader: RunReader, file: str, offset: int) -> Row | None:
    """Returns the response whose line starts at that byte offset, or None if none does."""
    found = next(reader.lines(path_of(file), offset), None)
    return in_full(found[1]) if found and found[0] == offset else None


def in_full(row: Row) -> Row:
    """Returns what the page shows of a saved response when it is opened."""
    shown = {key: row.get(key) for key in _SHOWN}
    return shown | {"reward": number(row.get("reward")), "stretches": _stretches(row)}


def _stretches(row: Row) -> list[Row]:
    """Cuts a response where the weight version changed. Format 1 did not record those places."""
    text, versions = str(row.get("response", "")), row.get("versions") or []
    try:
        cuts = [0, *row.get("version_starts", [0])[1:], len(text)]
        pieces = zip(versions, pairwise(cuts), strict=True)
        return [{"versions": [version], "text": text[a:b]} for version, (a, b) in pieces]
    except (TypeError, ValueError):
        return [{"versions": versions if isinstance(versions, list) else [], "text": text}]


def grid_steps(reader: RunReader) -> list[int]:
    """Returns the steps of the evaluations that the grid shows: every 2^n-th, and the last.

    With a power of two, a new evaluation seldom changes the choice.
    """
    steps, stride = reader.sample_steps()["eval"], 1
    while len(steps) > (_MAX_COLUMNS - 1) * stride:
        stride *= 2
    return sorted({*steps[::stride], *steps[-1:]})


def grid(reader: RunReader) -> Row:
    """Returns the problems of each evaluation set, with their accuracy at each of `grid_steps`."""
    steps = grid_steps(reader)
    paths = [sample_file("eval", step) for step in steps]
    reader.forget("scores", keep=set(paths))
    # The figures of a set with no name are directly under "eval/".
    reward_only = {"eval/default/" if p == "eval/" else p for p in reward_only_prefixes(reader)}
    sets: defaultdict[str, dict[str, Row]] = defaultdict(dict)
    for column, path in enumerate(paths):
        scores = reader.cached(path, "scores", partial(_scores, reader, path))
        for (name, key), (text, score) in scores.items():
            blank = {"id": key, "problem": text, "scores": [None] * len(steps)}
            problem = sets[name].setdefault(key, blank)
            if f"eval/{name}/" not in reward_only:
                problem["scores"][column] = score
    return {
        "steps": steps,
        "sets": {name: _sort_by_kind(list(p.values())) for name, p in sets.items()},
    }


def _scores(reader: RunReader, path: str) -> dict[tuple[str, str], tuple[str, float | None]]:
    """Returns the preview and accuracy of each problem of one evaluation, by set and id."""
    texts, correct = {}, defaultdict(list)
    for _, row in reader.lines(path):
        key = str(row.get("set", "default")), str(row.get("problem_id"))
        texts[key] = str(row.get("problem", ""))
        if isinstance(row.get("correct"), bool):
            correct[key].append(row["correct"])
    previews = _previews(texts.values())
    accuracies = {k: round(fmean(m), 2) for k, m in correct.items()}
    return {key: (previews[text], accuracies.get(key)) for key, text in texts.items()}


def _sort_by_kind(problems: list[Row]) -> dict[str, Any]:
    """Counts problems by kind, and sorts them: lost first, and the easiest of a kind first."""
    for problem in problems:
        problem["kind"] = _kind(problem["scores"])
    problems.sort(key=lambda p: (_KINDS.index(p["kind"]), -sum(filter(None, p["scores"]))))
    counts = dict.fromkeys(_KINDS[:-1], 0) | Counter(problem["kind"] for problem in problems)
    return {"counts": counts, "problems": problems[:_MAX_PROBLEMS]}


def _kind(scores: list[float | None]) -> str:
    """Returns which of `_KINDS` a problem is, from its accuracy at each evaluation."""
    if (last := scores[-1]) is None:
        return "no verdict"
    known = [score for score in scores if score is not None]
    # A long series has lucky samples, so there a level counts only if it held twice in a row.
    held = known if len(known) <= _FEW_COLUMNS else [known[0], *map(min, known, known[1:])]
    if round(max(held) - last, 2) >= 0.5:
        return "lost"
    if round(last - known[0], 2) >= 0.5:
        return "learnt"
    return "solved" if last >= 0.5 else "unsolved"

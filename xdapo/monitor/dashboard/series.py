"""Turns metrics into curves to plot: of one run, or the mean and range of several seeds."""

import math
import re
import warnings
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xdapo.monitor.dashboard.reader import Row

Column = NDArray[np.float64]
Table = dict[str, Column]  # with NaN where a step has no value
Reduction = Callable[..., Any]  # such as `np.nanmean`

_MAX_STEPS, _MAX_UPDATES = 5000, 10_000  # points in a line; more are merged
_MAX_FIGURES = 500_000  # in all of a line's evaluations, about 3.5 MB
_MAX_PART_POINTS = 250_000  # in all of a line's reward parts
_PARTS = "rollout/parts/"
_TIMES = ("time/rollout_s", "time/train_s", "time/load_s", "time/eval_s")
_PER_UPDATE = ("grad_norm", "clip_fraction", "max_log_ratio")
_PLOTTED = re.compile(
    r"tokens/(?!generated).*|time/(rollout|train|load|eval|other)_s|staleness/.*"
    r"|rollout/(reward|accuracy|mean_tokens|cut_off|no_answer|kept|rested|rest_saving)"
    r"|mismatch/(fresh_)?abs_mean|train/(entropy|tis_capped_fraction|teacher_kl)"
)


def tabulate(rows: list[Row]) -> Table:
    """Returns a column for each metric, and derived ones such as the wall clock."""
    keys = {"step", "time/step_s", "time/wall_s", *_TIMES}.union(*rows)
    table = {key: np.array([row.get(key, np.nan) for row in rows], np.float64) for key in keys}
    spent = np.nan_to_num(table["time/step_s"]) + np.nan_to_num(table["time/eval_s"])
    wall = table["time/wall_s"]  # a run of format 1 has none
    table["wall"] = np.maximum.accumulate(np.where(np.isnan(wall), np.cumsum(spent), wall))
    for key in _TIMES:
        table[key] = np.nan_to_num(table[key])
    table["time/other_s"] = np.maximum(np.diff(table["wall"], prepend=0) - spent, 0)
    if "rollout/groups_judged" in table and "rollout/groups_kept" in table:
        judged = table["rollout/groups_judged"]
        table["rollout/kept"] = table["rollout/groups_kept"] / np.where(judged, judged, np.nan)
    return table


def plot(tables: list[Table]) -> dict[str, Any]:
    """Returns one line for one or more runs, up to the last step that all of them have reached.

    Each point is the mean of the runs that have a value there. Later steps go under "ahead".
    """
    tables = [table for table in tables if len(table["step"])] or tables
    end = min(table["step"].max(initial=-1) for table in tables)
    steps = reduce(np.union1d, [table["step"] for table in tables])
    ahead = [_rows(t, t["step"] >= end) for t in tables if (t["step"] > end).any()]
    shared = [_at_steps(table, steps[steps <= end]) for table in tables]
    return _line(shared) | {"ahead": [_line([table]) for table in ahead]}


def _rows(table: Table, chosen: NDArray[np.bool_]) -> Table:
    return table if chosen.all() else {key: column[chosen] for key, column in table.items()}


def _at_steps(table: Table, steps: Column) -> Table:
    """Returns a table with a row for each of `steps`, which is NaN where the run has none."""
    if np.array_equal(table["step"], steps):
        return table
    has_row = np.isin(steps, table["step"])
    places = np.searchsorted(table["step"], steps).clip(max=len(table["step"]) - 1)
    filled = {key: np.where(has_row, column[places], np.nan) for key, column in table.items()}
    return filled | {"step": steps}


def _line(tables: list[Table]) -> dict[str, Any]:
    """Returns the curves of runs that have the same steps.

    "series" share the line's x values; "evaluations", "parts" and each of "updates" have their own.
    """
    steps, keys = tables[0]["step"], sorted(set().union(*tables))
    stride, absent = max(1, math.ceil(len(steps) / _MAX_STEPS)), np.full(len(steps), np.nan)

    def aligned(key: str) -> Column:
        """Returns one metric of every run, with shape [runs, steps]."""
        return np.stack([table.get(key, absent) for table in tables])

    wall = np.maximum.accumulate(np.nanmean(aligned("wall"), axis=0))
    figures = {key: aligned(key) for key in keys if key.startswith("eval/")}
    parts = {key: aligned(key) for key in keys if key.startswith(_PARTS)}
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # means over nothing
        return {
            **_axes(steps, wall, stride),
            "series": {
                key: _curve(aligned(key), stride, np.nanmean)
                for key in filter(_PLOTTED.fullmatch, keys)
            },
            "evaluations": _evaluations(figures, steps, wall),
            "parts": _reward_parts(parts, steps, wall),
            "updates": {
                name: _by_update([aligned(key) for key in update_keys], steps, wall)
                for name in _PER_UPDATE
                if (update_keys := _update_keys(name, keys)) and len(steps)
            },
        }


def _evaluations(figures: dict[str, Column], steps: Column, wall: Column) -> dict[str, Any]:
    """Returns the evaluation curves.

    If there are too many points they are thinned, not merged, so that each stays at its step with
    its interval.
    """
    known = [np.isfinite(values).any(axis=0) for values in figures.values()]
    places = np.flatnonzero(np.any(known, axis=0))
    stride = math.ceil(len(places) * max(1 / _MAX_STEPS, len(figures) / _MAX_FIGURES))
    places = np.union1d(places[:: max(stride, 1)], places[-1:])
    series = {key: _curve(values[:, places], 1, np.mean) for key, values in figures.items()}
    return _axes(steps[places], wall[places], 1) | {"series": series}


def _reward_parts(parts: dict[str, Column], steps: Column, wall: Column) -> dict[str, Any]:
    """Returns a curve for each reward part. The more parts there are, the more steps are merged."""
    stride = max(1, math.ceil(len(steps) * max(1 / _MAX_STEPS, len(parts) / _MAX_PART_POINTS)))
    series = {
        key: _curve(values, stride, np.nanmean)
        for key, values in parts.items()
        if np.isfinite(values).any()
    }
    return (_axes(steps, wall, stride) if series else {}) | {"series": series}


def _update_keys(name: str, keys: list[str]) -> list[str]:
    """Returns a metric's per-update keys in order, or else its per-step key if it has one."""
    update_keys = [key for key in keys if re.fullmatch(rf"update/{name}/\d+", key)]
    return sorted(update_keys, key=lambda key: (len(key), key)) or [
        k for k in keys if k == f"train/{name}"
    ]


def _by_update(columns: list[Column], steps: Column, wall: Column) -> dict[str, Any]:
    """Returns a curve with a point for each optimizer update, spread evenly within its step.

    Merging keeps the largest value, so that spikes show.
    """
    values = np.stack(columns, axis=-1).reshape(len(columns[0]), -1)
    places = (steps[:, None] - 1 + np.arange(1, len(columns) + 1) / len(columns)).ravel()
    stride = math.ceil(len(places) / _MAX_UPDATES)
    axes = _axes(places, np.interp(places, steps, wall), stride)
    return axes | _curve(values, stride, np.nanmax)


def _axes(steps: Column, wall: Column, stride: int) -> dict[str, Any]:
    axes = {"step": steps, "wall": wall}
    return {name: _as_list(_merged(values, stride, np.nanmax), 8) for name, values in axes.items()}


def _curve(values: Column, stride: int, merge: Reduction) -> dict[str, Any]:
    """Returns the mean of `values` [runs, points] over runs and, for several, the range."""
    parts: dict[str, Reduction] = {"y": np.nanmean}
    if len(values) > 1:
        parts |= {"low": np.nanmin, "high": np.nanmax}
    return {
        name: _as_list(_merged(over_runs(values, axis=0), stride, merge), 4)
        for name, over_runs in parts.items()
    }


def _merged(values: Column, stride: int, merge: Reduction) -> Column:
    """Merges every `stride` neighbouring points into one."""
    padded = np.append(values, np.full(-len(values) % stride, np.nan))
    merged: Column = merge(padded.reshape(-1, stride), axis=1)
    return merged


def _as_list(values: Column, digits: int) -> list[float | None]:
    """Returns the values for JSON: rounded to significant digits, with None in place of NaN."""
    return [float(f"{v:.{digits}g}") if math.isfinite(v) else None for v in values.tolist()]

"""Serves all that the page shows of its runs, except their samples."""

import json
import os
import re
import time
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from xdapo.monitor.dashboard.accuracy import (
    NEEDS_CORRECTNESS,
    is_false_accuracy,
    reward_only_prefixes,
)
from xdapo.monitor.dashboard.reader import Row, RunReader, number
from xdapo.monitor.dashboard.series import Table, plot, tabulate
from xdapo.monitor.health import check_health, flatten_settings
from xdapo.monitor.metrics import has_accuracy, is_training_row
from xdapo.monitor.secrets import without_secrets
from xdapo.monitor.status import HEARTBEAT_S

_SILENCE_S = 9 * HEARTBEAT_S
_RECENT_STEPS = 10  # over which speed is measured
_IDENTITY_FIELDS = ("name", "work_dir")  # they tell runs apart, and are no difference between them


def curves(readers: list[RunReader]) -> Row:
    """Returns the lines to plot, and the settings in which the runs differ.

    There is a line for each run, or for each set of runs that differ only in their seed.
    """
    names, configs = run_names(readers), [_settings(reader) for reader in readers]
    alike: defaultdict[str, list[int]] = defaultdict(list)
    for index, config in enumerate(configs):
        rest = {key: value for key, value in config.items() if key != "seed"}
        alike[json.dumps(rest, sort_keys=True) if config else str(index)].append(index)
    seed_groups = []
    for members in alike.values():
        are_seeds = len({configs[index].get("seed") for index in members}) == len(members)
        seed_groups += [members] if are_seeds else [[index] for index in members]
    lines = []
    for members in seed_groups:
        label = names[members[0]]
        if len(members) > 1:
            label += f" and {len(members) - 1} more"
        tables = [_table(readers[index]) for index in members]
        lines.append({"label": label, "runs": members, **plot(tables)})
    known = [config for config in configs if config]
    differences = [
        {"field": field, "values": [config.get(field) for config in configs]}
        for field in dict.fromkeys(field for config in known for field in config)
        if len({config.get(field) for config in known}) > 1
    ]
    return {"lines": lines, "differences": differences}


def states(readers: list[RunReader]) -> list[Row]:
    """Returns each run's progress and warnings. It is cheap, since the page polls it."""
    return [_state(r, name) for r, name in zip(readers, run_names(readers), strict=True)]


def run_names(readers: list[RunReader]) -> list[str]:
    """Returns each run's path relative to the folder that holds them all."""
    shared = Path(os.path.commonpath([reader.path.parent for reader in readers]))
    return [str(reader.path.relative_to(shared)) for reader in readers]


def _state(reader: RunReader, name: str) -> Row:
    """Returns one run's entry in `states`."""
    rows, status, config = reader.metrics(), reader.document("status.json"), _settings(reader)
    settings = {key: json.loads(value) for key, value in config.items()}
    state = status.get("state") or ("finished" if reader.stamp("hf/final") else "unknown")
    if state == "running" and time.time() - (number(status.get("updated")) or 0) > _SILENCE_S:
        state = "silent"
    last = rows[-1] if rows else {}
    step = last.get("step", 0)
    total = number(status.get("total_steps")) or number(settings.get("steps"))
    recent = [row for row in rows[-_RECENT_STEPS:] if is_training_row(row)]
    step_s = fmean(row["time/step_s"] for row in recent) if recent else None
    table = _table(reader)
    left_s = None
    if step_s and total and state == "running":
        # The steps still to come will also pay for evaluation.
        eval_s = float(table["time/eval_s"][1:].sum()) / max(len(rows) - 1, 1)
        left_s = (step_s + eval_s) * (total - step)
    earlier = rows[-len(recent) - 1] if len(rows) > len(recent) else {}
    tokens = last.get("tokens/trained", 0) - earlier.get("tokens/trained", 0)
    return {
        "name": name,
        "state": state,
        "detail": status.get("message") or (status.get("activity") if state == "running" else None),
        "step": step,
        "total_steps": total,
        "step_s": step_s,
        "tokens_per_s": tokens / (step_s * len(recent)) if step_s else None,
        "wall_s": number(float(table["wall"][-1])) if rows else None,
        "left_s": left_s,
        "warnings": reader.cached(
            "metrics.jsonl", f"health {config}", lambda: [*check_health(rows, settings).values()]
        ),
        "sets": reader.cached(
            "metrics.jsonl", "sets", lambda: _evaluations(rows, reward_only_prefixes(reader))
        ),
        "spent_s": {
            part: number(float(table[f"time/{part}_s"].sum()))
            for part in ("rollout", "train", "load", "eval", "other")
        },
        "tokens": {
            k.removeprefix("tokens/"): number(v) for k, v in last.items() if k.startswith("tokens/")
        },
        "stamp": str([reader.stamp(name) for name in ("metrics.jsonl", "config.json", "samples")]),
    }


def _evaluations(rows: list[Row], reward_only: set[str]) -> list[Row]:
    """Returns each evaluation set's first and latest figures.

    The keys directly under `eval/` count as a set, "default", only if no set has a name.
    """
    keys = dict.fromkeys(key for row in rows for key in row if key.startswith("eval/"))
    matches = (re.fullmatch(r"eval/(?!custom/)([^/]+)/mean_tokens", key) for key in keys)
    named = [match[1] for match in matches if match]
    prefixes = {name: f"eval/{name}/" for name in named} or {"default": "eval/"}
    sets = []
    for name, prefix in prefixes.items():
        evaluated = [
            row for row in rows if any(prefix + key in row for key in ("accuracy", "reward"))
        ]
        ends = [
            {k.removeprefix(prefix): number(v) for k, v in row.items() if k.startswith(prefix)}
            | {"step": row["step"]}
            for row in evaluated[:1] + evaluated[-1:]
        ]
        if prefix in reward_only or not has_accuracy(evaluated, prefix):
            ends = [
                {k: v for k, v in end.items() if not NEEDS_CORRECTNESS.match(k)} for end in ends
            ]
        if ends:
            sets.append({"name": name, "prefix": prefix, "first": ends[0], "last": ends[1]})
    return sets


def _table(reader: RunReader) -> Table:
    """Returns a run's metrics by column, without the accuracies that measure nothing."""

    def build() -> Table:
        table, reward_only = tabulate(reader.metrics()), reward_only_prefixes(reader)
        return {k: column for k, column in table.items() if not is_false_accuracy(k, reward_only)}

    return reader.cached("metrics.jsonl", "table", build)


def _settings(reader: RunReader) -> dict[str, str]:
    """Returns a run's settings by dotted path, each as JSON text, with secrets hidden."""
    settings = flatten_settings(without_secrets(reader.document("config.json").get("experiment")))
    return {
        k: json.dumps(v, ensure_ascii=False)
        for k, v in settings.items()
        if k not in _IDENTITY_FIELDS
    }

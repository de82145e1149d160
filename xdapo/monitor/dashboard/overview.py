"""Serves all that the page shows of its runs, except their samples."""

import json
import os
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from xdapo.checkpoint.folder import sample_file
from xdapo.monitor.dashboard.accuracy import (
    NEEDS_CORRECTNESS,
    is_false_accuracy,
    reward_only_prefixes,
)
from xdapo.monitor.dashboard.reader import Row, RunReader, number
from xdapo.monitor.dashboard.series import Table, plot, tabulate
from xdapo.monitor.dashboard.settings import settings_as_text
from xdapo.monitor.health import check_health
from xdapo.monitor.metrics import has_accuracy, is_training_row, set_prefixes
from xdapo.monitor.secrets import without_secrets
from xdapo.monitor.status import is_silent

_RECENT_STEPS = 10  # over which speed is measured


def curves(readers: list[RunReader], seeds_apart: bool = False) -> Row:
    """Returns the lines to plot, and the settings in which the runs differ.

    Runs that differ only in their seed share a line, unless `seeds_apart`.
    """
    names, configs = run_names(readers), [settings_as_text(reader) for reader in readers]
    alike: defaultdict[str, list[int]] = defaultdict(list)
    for index, config in enumerate(configs):
        rest = {key: value for key, value in config.items() if key != "seed"}
        alike[json.dumps(rest, sort_keys=True) if config else str(index)].append(index)
    seed_groups = []
    for members in alike.values():
        are_seeds = len({configs[index].get("seed") for index in members}) == len(members)
        seed_groups += (
            [members] if are_seeds and not seeds_apart else [[index] for index in members]
        )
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
    stamp = _stamp(reader)  # first, so that a write during this call changes the next stamp
    rows, status = reader.metrics(), reader.document("status.json")
    settings = {key: json.loads(value) for key, value in settings_as_text(reader).items()}
    state = _state_name(reader, status)
    detail = status.get("message") or (status.get("activity") if state == "running" else None)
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
        "detail": without_secrets(detail),
        "updated": number(status.get("updated")),
        "step": step,
        "total_steps": total,
        "step_s": step_s,
        "tokens_per_s": tokens / (step_s * len(recent)) if step_s else None,
        "wall_s": number(float(table["wall"][-1])) if rows else None,
        "left_s": left_s,
        "warnings": reader.cached(
            "metrics.jsonl",
            "health",
            lambda: [*check_health(reader.metrics(), settings).values()],
            inputs=settings,
        ),
        "sets": reader.cached("metrics.jsonl", "sets", lambda: _evaluations(reader)),
        "spent_s": {
            part: number(float(table[f"time/{part}_s"].sum()))
            for part in ("rollout", "train", "load", "eval", "other")
        },
        "tokens": {
            k.removeprefix("tokens/"): number(v) for k, v in last.items() if k.startswith("tokens/")
        },
        "stamp": stamp,
    }


def _stamp(reader: RunReader) -> str:
    """Returns a text that changes whenever the page should ask for the run's data again."""
    # A folder's own time may be too coarse to show that its newest file was written again.
    newest = [
        sample_file(kind, steps[-1]) for kind, steps in reader.sample_steps().items() if steps
    ]
    return str(
        [reader.stamp(name) for name in ("metrics.jsonl", "config.json", "samples", *newest)]
    )


def _state_name(reader: RunReader, status: Row) -> str:
    """Returns the launcher's own word for its state, or what the folder shows in place of one."""
    if status.get("state") == "running" and is_silent(status):
        return "silent"
    if status.get("state"):
        return str(status["state"])
    if reader.stamp("hf/final"):
        return "finished"
    return "unknown" if reader.metrics() else "waiting"


def _evaluations(reader: RunReader) -> list[Row]:
    """Returns each evaluation set's first and latest figures."""
    rows, reward_only = reader.metrics(), reward_only_prefixes(reader)
    sets = []
    for name, prefix in set_prefixes(rows).items():
        scored = [row for row in rows if f"{prefix}accuracy" in row or f"{prefix}reward" in row]
        evaluated = scored or [row for row in rows if f"{prefix}mean_tokens" in row]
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

"""Saves a run's page as one file, `dashboard.html`, with as much of its data as fits."""

import time
from functools import partial
from itertools import groupby, islice

from xdapo.checkpoint.folder import file_name, path_of
from xdapo.monitor.dashboard.excerpt import excerpt
from xdapo.monitor.dashboard.grid import grid
from xdapo.monitor.dashboard.overview import curves, states
from xdapo.monitor.dashboard.page import as_json, render
from xdapo.monitor.dashboard.reader import Row, RunReader
from xdapo.monitor.dashboard.settings import describe

_MAX_BYTES = 14_000_000
_GRID_BYTES = 3_000_000
# One file's samples get one of these sizes. They are few, so that an excerpt is seldom made again.
_FILE_BYTES = (2_000_000, 1_000_000, 500_000, 250_000, 120_000)
_RECENT_STEPS = 8


def snapshot(reader: RunReader) -> bytes:
    """Returns a run's page as one file that needs no server.

    Most room goes to the samples that the page opens with: those of the last finished step, and of
    the last and the first evaluation.
    """
    [state], shown_grid = states([reader]), _grid_that_fits(reader)
    answers: Row = {"time": time.time(), "states": [state], "curves": curves([reader])}
    answers |= {"settings/0": describe(reader), "grid/0": shown_grid}
    evaluations = [("eval", step) for step in shown_grid["steps"]]
    steps = [("step", step) for step in reader.sample_steps()["step"][-_RECENT_STEPS:]]
    finished = [(kind, step) for kind, step in steps if step <= state["step"]] or steps
    main = list(dict.fromkeys(evaluations[-1:] + finished[-1:] + evaluations[:1]))
    others = [file for file in steps[::-1] + evaluations[::-1] if file not in main]
    reader.forget("excerpt", keep={path_of(file_name(*file)) for file in main + others})

    bytes_left = _MAX_BYTES - len(render(answers))
    held: dict[str, list[int]] = {"step": [], "eval": []}
    for files in filter(None, (main, others)):
        share = bytes_left / len(files)
        max_bytes = next((size for size in _FILE_BYTES if size <= share), _FILE_BYTES[-1])
        for kind, step in files:
            file = file_name(kind, step)
            choose = partial(excerpt, reader, file, max_bytes)
            chosen = reader.cached(path_of(file), "excerpt", choose, inputs=max_bytes)
            if (size := len(as_json(chosen))) <= bytes_left:
                answers |= chosen
                bytes_left -= size
                held[kind] = sorted([*held[kind], step])
    return render(answers | {"files/0": held})


def _grid_that_fits(reader: RunReader) -> Row:
    """Returns the grid. A large one loses inner columns, then problems of its commonest kinds."""
    shown = grid(reader)
    while len(as_json(shown)) > _GRID_BYTES and len(steps := shown["steps"]) > 2:
        shown = grid(reader, steps=[*steps[:-1:2], steps[-1]])
    limit = max((len(each["problems"]) for each in shown["sets"].values()), default=0)
    while len(as_json(shown)) > _GRID_BYTES and limit:
        limit //= 2
        for each in shown["sets"].values():
            by_kind = groupby(each["problems"], key=lambda problem: problem["kind"])
            each["problems"] = [p for _, alike in by_kind for p in islice(alike, limit)]
    return shown

"""Reads the metrics and samples of a run folder, of any format, even while it is written."""

import json
import math
import os
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
Row = dict[str, Any]

SAMPLE_FILE = re.compile(r"(step|eval)-(\d{6,})")
_BUFFER_BYTES = 1 << 18  # a line is often longer than the default buffer


class RunReader:
    """Reads one run's files for the dashboard, and caches what is computed from them.

    A missing or damaged file reads as empty. File names are relative to the run folder.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self._cache: dict[tuple[str, str], tuple[object, Any]] = {}
        # Requests for the same thing share the work, and a long one holds up no other.
        self._locks: defaultdict[str, threading.RLock] = defaultdict(threading.RLock)

    def stamp(self, name: str) -> tuple[int, int, int] | None:
        """Returns a value that changes when the file does, or None if there is no such file."""
        try:
            status = (self.path / name).stat()
        except OSError:
            return None
        return status.st_mtime_ns, status.st_size, status.st_ino

    def cached(self, name: str, use: str, compute: Callable[[], T], inputs: object = None) -> T:
        """Returns `compute()`, cached under `use` until the file `name` or `inputs` changes.

        `compute` must read the file itself: rows read before this call may be older than its stamp.
        """
        with self._locks[use]:
            stamp, known = (self.stamp(name), inputs), self._cache.get((name, use))
            if known is None or known[0] != stamp:
                known = self._cache[name, use] = stamp, compute()
        value: T = known[1]
        return value

    def forget(self, use: str, keep: set[str]) -> None:
        """Drops the values cached under `use`, except those of the files in `keep`."""
        for key in [key for key in list(self._cache) if key[1] == use and key[0] not in keep]:
            self._cache.pop(key, None)

    def cached_briefly(self, name: str, use: str, compute: Callable[[], T], files: int) -> T:
        """Works like `cached`, but keeps only the values of the last few `files` asked for."""
        with self._locks[use]:
            value = self.cached(name, use, compute)
            self._cache[name, use] = self._cache.pop((name, use))  # moves it to the end
            names = [key[0] for key in list(self._cache) if key[1] == use]
            self.forget(use, keep=set(names[-files:]))
        return value

    def lines(self, name: str, start: int = 0) -> Iterator[tuple[int, Row]]:
        """Yields the byte offset and object of each whole line of a JSONL file, from `start`."""
        try:
            with self._safe_path(name).open("rb", buffering=_BUFFER_BYTES) as file:
                file.seek(start)
                for line in file:
                    if row := _parse(line):
                        yield start, row
                    start += len(line)
        except OSError:
            return

    def document(self, name: str) -> Row:
        """Returns the object in a JSON file."""
        try:
            return _parse(self._safe_path(name).read_bytes())
        except OSError:
            return {}

    def _safe_path(self, name: str) -> Path:
        """Returns a file's path, but refuses a symbolic link, which could lead anywhere."""
        if (path := self.path / name).is_symlink():
            raise PermissionError(name)
        return path

    def metrics(self) -> list[Row]:
        """Returns the rows of metrics.jsonl in order of step, with only their numeric values."""

        def read() -> list[Row]:
            rows = (row for _, row in self.lines("metrics.jsonl"))
            by_step = {row["step"]: row for row in rows if type(row.get("step")) is int}
            return [
                {k: v for k, v in by_step[step].items() if type(v) in (int, float)}
                for step in sorted(by_step)
            ]

        return self.cached("metrics.jsonl", "rows", read)

    def sample_steps(self) -> dict[str, list[int]]:
        """Returns the steps with saved samples: training's under "step", others under "eval"."""
        steps: dict[str, list[int]] = {"step": [], "eval": []}
        names = os.listdir(self.path / "samples") if (self.path / "samples").is_dir() else []
        for name in names:
            if match := SAMPLE_FILE.fullmatch(name.removesuffix(".jsonl")):
                steps[match[1]].append(int(match[2]))
        return {kind: sorted(found) for kind, found in steps.items()}


def _parse(data: bytes) -> Row:
    try:
        value = json.loads(data, parse_constant=lambda _: None)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def number(value: Any) -> float | None:
    """Returns the value if it is a finite number, or else None."""
    return value if isinstance(value, int | float) and math.isfinite(value) else None

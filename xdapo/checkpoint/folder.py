"""The run folder: its lock, the resolved config, metrics, samples and exported models."""

import fcntl
import itertools
import json
import logging
import math
import os
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from xdapo.checkpoint.frames import FORMAT_VERSION, Record, check_format
from xdapo.config import Experiment
from xdapo.errors import InputError
from xdapo.utils.disk import explain_write_errors, remove, remove_scratch, write_atomically
from xdapo.version import __version__

_RESULTS = ("metrics.jsonl", "samples", "hf/*", "checkpoints/*", "journal/*")
_EXPORT_NOTE = "xdapo.json"  # in an export: the step of its weights

log = logging.getLogger(__name__)


class RunFolder:
    """Reads and writes one run's folder. Only the process that has opened it may write."""

    def __init__(self, experiment: Experiment) -> None:
        # Absolute, since a user's function may change the working directory.
        self.path = Path(experiment.work_dir or f"runs/{experiment.name}").expanduser().absolute()
        self._experiment = experiment
        self._metrics = self.path / "metrics.jsonl"
        self.rows: list[Record] = []  # of metrics.jsonl, once the folder is open

    def stored_config(self) -> Record | None:
        """Returns the config.json of a run to resume, or None. Others' results are refused."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"the run folder {self.path} is a file")
        path, advice = self.path / "config.json", "set WORK_DIR to a new folder, or move this one"
        if not path.exists() and not any(any(self.path.glob(name)) for name in _RESULTS):
            return None
        try:
            stored: Record = json.loads(path.read_text())
            check_format(stored["format_version"], self.path)
        except (OSError, ValueError, LookupError, TypeError):
            raise InputError(
                f"{self.path} already holds a run or a model, but no config.json of xdapo's that "
                f"can be read, and is left as it is: {advice}"
            ) from None
        if stored["format_version"] > 1:
            return stored
        if any(self.path.glob("hf/*")) or any(row["step"] for row in read_metrics(self.path)[0]):
            raise InputError(
                f"{self.path} already holds a run of format 1, which has no checkpoints, and is "
                f"left as it is: {advice}. MODEL_PATH can start from a model in its hf/"
            )
        return None

    def size_so_far(self) -> str | None:
        """Returns "full" or "small", if the folder holds a step of a config that has both sizes."""
        with suppress(InputError):
            stored = self.stored_config()
            if stored and stored["size"] and any(row["step"] for row in read_metrics(self.path)[0]):
                return str(stored["size"]).split()[0]
        return None

    def open(self) -> None:
        """Creates and locks the folder, and reads its metrics."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = (self.path / ".lock").open("w")
        except OSError as error:
            raise InputError(f"cannot write to the run folder {self.path}: {error}") from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # dies with the process
        except BlockingIOError:
            self.close()
            raise InputError(f"another launcher is using {self.path}") from None
        except OSError as error:  # some cluster file systems have no locks
            log.warning("cannot lock %s against a second launcher: %s", self.path, error)
        os.register_at_fork(after_in_child=self._lock.close)  # or a judger's orphan would hold it
        self.rows, self._is_torn = read_metrics(self.path)

    def close(self) -> None:
        self._lock.close()

    def last_step(self) -> int:
        return int(self.rows[-1]["step"]) if self.rows else 0

    def write_config(self, settings: Record) -> None:
        """Writes config.json, and clears away what a killed launch left half written."""
        for name in (".", "samples", "hf", "checkpoints"):
            remove_scratch(self.path / name)
        resolved = {
            "format_version": FORMAT_VERSION,
            "size": self._experiment._size,
            "overrides": self._experiment._overrides,
            "versions": {"xdapo": __version__} | {n: version(n) for n in ("torch", "transformers")},
            **settings,
        }
        write_atomically(
            self.path / "config.json", [json.dumps(resolved, indent=2).encode() + b"\n"]
        )
        with explain_write_errors(self.path):
            (self.path / "samples").mkdir(exist_ok=True)
            self._metrics.touch()

    def write_row(self, metrics: Record) -> Record:
        """Adds a step's row, or replaces it if it is the last. Returns what is new in it."""
        row = {k: v if v is None or math.isfinite(v) else None for k, v in metrics.items()}
        replaces = bool(self.rows) and self.last_step() == row["step"]
        earlier, old = (self.rows[:-1], self.rows[-1]) if replaces else (self.rows, {})
        added = {key: value for key, value in row.items() if (key, value) not in old.items()}
        if not added and not self._is_torn:
            return {}
        if replaces or self._is_torn:
            self._write_rows([*earlier, row])
            return added
        self._is_torn = True  # until the line is whole
        with explain_write_errors(self._metrics), self._metrics.open("ab") as file:
            file.write(_line(row))
            file.flush()
            os.fsync(file.fileno())
        self._is_torn = False
        self.rows.append(row)
        return added

    def _write_rows(self, rows: list[Record]) -> None:
        write_atomically(self._metrics, map(_line, rows))
        self.rows, self._is_torn = rows, False

    def write_samples(self, name: str, rows: Iterable[Record]) -> None:
        write_atomically(self.path / name, map(_line, rows))

    def read_callback_state(self) -> Record | None:
        """Returns the last `step` that the callbacks have seen, and whether one said `stop`."""
        path = self.path / "callbacks.json"
        return json.loads(path.read_bytes()) if path.exists() else None

    def write_callback_state(self, state: Record | None) -> None:
        path = self.path / "callbacks.json"
        if state:
            write_atomically(path, [_line(state)])
        elif path.exists():
            with explain_write_errors(path):
                path.unlink()

    def export_path(self, name: str) -> Path:
        return self.path / "hf" / name

    def exports_of(self, step: int) -> list[Path]:
        """Returns the exported models that hold the weights of this step."""
        paths = [self.export_path(f"step-{step}")]
        if step == self.last_step():
            paths.append(self.export_path("final"))
        if export_step(self.export_path("best")) == step:
            paths.append(self.export_path("best"))
        return [path for path in paths if path.is_dir()]

    def rename_final_export(self, step: int) -> None:
        """Renames hf/final after its step, because the run is being extended."""
        final, numbered = self.export_path("final"), self.export_path(f"step-{step}")
        with explain_write_errors(numbered):
            if numbered.exists():
                remove(final)
            elif final.exists():
                final.rename(numbered)

    def discard_step_zero(self) -> None:
        """Removes the results of a launch that finished no step, so that another starts anew."""
        with explain_write_errors(self.path):
            for path in (sample_file("step", 1), sample_file("eval", 0), self._metrics.name):
                (self.path / path).unlink(missing_ok=True)
        self.rows, self._is_torn = [], False

    def rewind(self, step: int, moved: list[Path], copied: list[Path]) -> Path:
        """Sets aside `moved`, copies of `copied` and all results after `step`. Returns where."""
        results = [*self.path.glob("samples/*.jsonl"), *self.path.glob("hf/step-*")]
        numbers = {path: re.fullmatch(r"\w+-(\d+)", path.stem) for path in results}
        later = [path for path, number in numbers.items() if number and int(number[1]) > step]
        if (export_step(best := self.export_path("best")) or 0) > step:
            later.append(best)
        choices = (self.path / "abandoned" / str(number) for number in itertools.count(1))
        aside = next(path for path in choices if not path.exists())
        rows = [row for row in self.rows if row["step"] <= step]
        with explain_write_errors(aside):
            aside.mkdir(parents=True)
            if rows != self.rows:
                shutil.copy(self._metrics, aside)
                self._write_rows(rows)
            # Last of all go the files that tell the next start that there is something to rewind.
            for path in [*copied, *later, *moved]:
                (target := aside / path.parent.name / path.name).parent.mkdir(exist_ok=True)
                (shutil.copy if path in copied else os.rename)(path, target)
        return aside


def read_metrics(run: Path) -> tuple[list[Record], bool]:
    """Returns the rows of a run's metrics.jsonl, and whether a torn line follows them."""
    path = run / "metrics.jsonl"
    try:
        *lines, rest = (path.read_bytes() if path.exists() else b"").split(b"\n")
        rows = [json.loads(line) for line in lines if line.strip()]
        if not all(isinstance(row["step"], int) for row in rows):
            raise ValueError("a step is no integer")
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"cannot read {path} ({error}): mend or move it") from None
    return rows, bool(rest)


def write_export_step(export: Path, step: int) -> None:
    write_atomically(export / _EXPORT_NOTE, [_line({"step": step})])


def export_step(export: Path) -> int | None:
    """Returns the step whose weights an export holds, or None if it does not say."""
    try:
        return int(json.loads((export / _EXPORT_NOTE).read_bytes())["step"])
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _line(row: Record) -> bytes:
    return json.dumps(row).encode() + b"\n"


def file_name(kind: str, step: int) -> str:
    return f"{kind}-{step:06d}"


def path_of(file: str) -> str:
    return f"samples/{file}.jsonl"


def sample_file(kind: str, step: int) -> str:
    return path_of(file_name(kind, step))

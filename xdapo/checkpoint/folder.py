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

from xdapo import __version__
from xdapo.checkpoint.frames import FORMAT_VERSION, Record, check_format
from xdapo.config.loading import LoadedConfig
from xdapo.errors import InputError
from xdapo.utils.disk import remove, remove_scratch, write_whole, writing

_RESULTS = ("metrics.jsonl", "samples", "hf/*", "checkpoints/*", "journal/*")

log = logging.getLogger(__name__)


class RunFolder:
    def __init__(self, config: LoadedConfig) -> None:
        experiment = config.experiment
        self.path = Path(experiment.work_dir or f"runs/{experiment.name}").expanduser()
        self._config = config
        self._metrics = self.path / "metrics.jsonl"
        self.rows: list[Record] = []  # of metrics.jsonl, once the folder is open

    def stored_config(self) -> Record | None:
        """That of a run to go on with, if there is one. Any other contents of worth are refused."""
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
        if any(self.path.glob("hf/*")) or any(row["step"] for row in self._read_rows()[0]):
            raise InputError(
                f"{self.path} already holds a run of format 1, which has no checkpoints, and is "
                f"left as it is: {advice}. MODEL_PATH can start from a model in its hf/"
            )
        return None

    def size_so_far(self) -> str | None:
        """Full or small, if the folder holds a step of a config that has both."""
        with suppress(InputError):
            stored = self.stored_config()
            if stored and stored["size"] and any(row["step"] for row in self._read_rows()[0]):
                return str(stored["size"]).split()[0]
        return None

    def open(self) -> None:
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
        self.rows, self._is_torn = self._read_rows()

    def close(self) -> None:
        self._lock.close()

    def _read_rows(self) -> tuple[list[Record], bool]:
        """And whether a torn line follows them."""
        try:
            *lines, rest = (self._metrics.read_bytes() if self._metrics.exists() else b"").split(
                b"\n"
            )
            rows = [json.loads(line) for line in lines if line.strip()]
            if not all(isinstance(row["step"], int) for row in rows):
                raise ValueError("a step is no integer")
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise InputError(f"cannot read {self._metrics} ({error}): mend or move it") from None
        return rows, bool(rest)

    def last_step(self) -> int:
        return int(self.rows[-1]["step"]) if self.rows else 0

    def write_config(self, settings: Record) -> None:
        for name in (".", "samples", "hf", "checkpoints"):
            remove_scratch(self.path / name)
        resolved = {
            "format_version": FORMAT_VERSION,
            "size": self._config.size,
            "overrides": self._config.overrides,
            "versions": {"xdapo": __version__} | {n: version(n) for n in ("torch", "transformers")},
            **settings,
        }
        write_whole(self.path / "config.json", [json.dumps(resolved, indent=2).encode() + b"\n"])
        with writing(self.path):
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
        with writing(self._metrics), self._metrics.open("ab") as file:
            file.write(_line(row))
            file.flush()
            os.fsync(file.fileno())
        self._is_torn = False
        self.rows.append(row)
        return added

    def _write_rows(self, rows: list[Record]) -> None:
        write_whole(self._metrics, map(_line, rows))
        self.rows, self._is_torn = rows, False

    def write_samples(self, name: str, rows: Iterable[Record]) -> None:
        write_whole(self.path / name, map(_line, rows))

    def export_path(self, name: str) -> Path:
        return self.path / "hf" / name

    def reopen_final(self, step: int) -> None:
        """The run goes on, so what was its final model is only that step's."""
        final, numbered = self.export_path("final"), self.export_path(f"step-{step}")
        with writing(numbered):
            if numbered.exists():
                remove(final)
            elif final.exists():
                final.rename(numbered)

    def forget_false_start(self) -> None:
        with writing(self.path):
            for path in (sample_file("step", 1), sample_file("eval", 0), self._metrics.name):
                (self.path / path).unlink(missing_ok=True)
        self.rows, self._is_torn = [], False

    def rewind(self, step: int, moved: list[Path], copied: list[Path]) -> Path:
        """Puts these, and all results of later steps, in a new folder, which it returns."""
        results = [*self.path.glob("samples/*.jsonl"), *self.path.glob("hf/step-*")]
        numbers = {path: re.fullmatch(r"\w+-(\d+)", path.stem) for path in results}
        later = [path for path, number in numbers.items() if number and int(number[1]) > step]
        choices = (self.path / "abandoned" / str(number) for number in itertools.count(1))
        aside = next(path for path in choices if not path.exists())
        rows = [row for row in self.rows if row["step"] <= step]
        with writing(aside):
            aside.mkdir(parents=True)
            if rows != self.rows:
                shutil.copy(self._metrics, aside)
                self._write_rows(rows)
            # Last of all go the files that tell the next start that there is something to rewind.
            for path in [*copied, *later, *moved]:
                (target := aside / path.parent.name / path.name).parent.mkdir(exist_ok=True)
                (shutil.copy if path in copied else os.rename)(path, target)
        return aside


def _line(row: Record) -> bytes:
    return json.dumps(row).encode() + b"\n"


def file_name(kind: str, step: int) -> str:
    return f"{kind}-{step:06d}"


def path_of(file: str) -> str:
    return f"samples/{file}.jsonl"


def sample_file(kind: str, step: int) -> str:
    return path_of(file_name(kind, step))

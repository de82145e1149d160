"""The run folder: the resolved config, metrics, samples and exported models."""

import fcntl
import json
import logging
import math
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from xdapo.config.loading import LoadedConfig
from xdapo.errors import InputError
from xdapo.report.metrics import Metrics
from xdapo.rollout import Group, Rollout

FORMAT_VERSION = 1

log = logging.getLogger(__name__)


class RunFolder:
    def __init__(self, config: LoadedConfig) -> None:
        experiment = config.experiment
        self.path = Path(experiment.work_dir or f"runs/{experiment.name}").expanduser()
        self._config = config

    def check(self) -> None:
        """Refuses a folder in which starting would overwrite something of worth."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"the run folder {self.path} is a file")
        if self._holds_results():
            raise InputError(
                f"{self.path} already holds a run or a model, and is left as it is: "
                "set WORK_DIR to a new folder, or move this one"
            )

    def _holds_results(self) -> bool:
        if any(self.path.glob("hf/*")):
            return True
        config, metrics = self.path / "config.json", self.path / "metrics.jsonl"
        if not config.exists():
            return metrics.exists() or (self.path / "samples").exists()
        try:
            lines = metrics.read_text().splitlines() if metrics.exists() else []
            is_ours = "format_version" in json.loads(config.read_text())
            return not is_ours or any(json.loads(line)["step"] for line in lines)
        except (OSError, ValueError, LookupError, TypeError):
            return True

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
        self.check()
        # What is here is from a start that never finished a step.
        (self.path / "samples").mkdir(exist_ok=True)
        for name in (sample_file("step", 1), sample_file("eval", 0)):
            (self.path / name).unlink(missing_ok=True)
        (self.path / "metrics.jsonl").write_text("")
        resolved = {
            "format_version": FORMAT_VERSION,
            "size": self._config.size,
            "overrides": self._config.overrides,
            "versions": {name: version(name) for name in ("xdapo", "torch", "transformers")},
            "experiment": self._config.experiment.model_dump(),
        }
        self._write("config.json", [json.dumps(resolved, indent=2, default=_name)])

    def close(self) -> None:
        self._lock.close()

    def append_metrics(self, metrics: Metrics) -> None:
        with (self.path / "metrics.jsonl").open("a") as file:
            file.write(_metrics_line(metrics) + "\n")

    def amend_metrics(self, metrics: Metrics) -> None:
        """Adds to the last step's row."""
        *earlier, last = (self.path / "metrics.jsonl").read_text().splitlines()
        self._write("metrics.jsonl", [*earlier, _metrics_line(json.loads(last) | metrics)])

    def write_samples(self, name: str, rows: Iterable[dict[str, Any]]) -> None:
        self._write(name, map(json.dumps, rows))

    @contextmanager
    def exporting(self, name: str) -> Iterator[tuple[Path, Path]]:
        """A folder to write into, and where under hf/ it then appears, whole or not at all."""
        target = self.path / "hf" / name
        partial = self.path.absolute() / f".{name}.partial"  # a rank has its own directory
        shutil.rmtree(partial, ignore_errors=True)
        yield partial, target
        target.parent.mkdir(exist_ok=True)
        partial.rename(target)

    def _write(self, name: str, lines: Iterable[str]) -> None:
        partial = self.path / f".{Path(name).name}.partial"
        with partial.open("w") as file:
            file.writelines(line + "\n" for line in lines)
        partial.replace(self.path / name)


def _metrics_line(metrics: Metrics) -> str:
    """JSON has no NaN."""
    return json.dumps({k: v if v is None or math.isfinite(v) else None for k, v in metrics.items()})


def sample_file(kind: str, step: int) -> str:
    return f"samples/{kind}-{step:06d}.jsonl"


def sample_row(group: Group, rollout: Rollout, response: str, fate: str) -> dict[str, Any]:
    verdict = rollout.verdict
    return {
        "problem_id": group.problem.id,
        "group": group.number,
        "problem": group.problem.messages[-1]["content"],
        "gold": group.problem.answer,
        "response": response,
        "answer": verdict.answer if verdict else None,
        "correct": verdict.correct if verdict else None,
        "reward": verdict.reward if verdict else None,
        "parts": dict(verdict.parts) if verdict else {},
        "error": rollout.error,
        "finish": rollout.finish,
        "tokens": len(rollout.ids),
        "versions": rollout.versions,
        "fate": fate,
    }


def _name(value: Any) -> str:
    """How a function, or anything else that JSON lacks, is recorded."""
    named = getattr(value, "__qualname__", None)
    return f"{value.__module__}.{named}" if named else repr(value)

"""Sends metrics to TensorBoard and Weights & Biases.

Each tracker has a thread of its own, so that its errors and stalls never reach training.
"""

import asyncio
import importlib
import logging
import os
import secrets
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from xdapo.config import Trackers
from xdapo.errors import InputError, format_error
from xdapo.monitor.secrets import without_secrets
from xdapo.types import Metrics
from xdapo.utils.threads import WorkThread

_CLOSE_S = 30

log = logging.getLogger(__name__)


class Tracker(Protocol):
    """An experiment tracker's library. Its calls may block or raise."""

    def write(self, step: int, values: dict[str, float]) -> None: ...

    def close(self) -> None: ...


class TensorBoard:
    """Writes event files to the run's `tensorboard` folder."""

    def __init__(self, run: Path, next_step: int) -> None:
        writer = importlib.import_module("torch.utils.tensorboard").SummaryWriter
        # After a run has gone back, this hides what it had reported of later steps.
        self._writer = writer(str(run / "tensorboard"), purge_step=next_step)

    def write(self, step: int, values: dict[str, float]) -> None:
        for key, value in values.items():
            self._writer.add_scalar(key, value, step)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases:
    """Logs to a W&B run. Its id is kept in the run folder, so that a resume continues it."""

    def __init__(self, run: Path, project: str, experiment: dict[str, Any]) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # to an address that nobody named
        wandb = importlib.import_module("wandb")
        if not (identity := run / "wandb" / "id").exists():
            identity.parent.mkdir(exist_ok=True)
            identity.write_text(secrets.token_hex(8))
        self._run = wandb.init(
            project=project,
            name=experiment["name"],
            id=identity.read_text(),
            resume="allow",
            dir=run,
            config=without_secrets(experiment),
            settings=wandb.Settings(console="off", quiet=True),
        )
        self._run.define_metric("*", step_metric="step")  # its own counter cannot go back

    def write(self, step: int, values: dict[str, float]) -> None:
        self._run.log({"step": step, **values})

    def close(self) -> None:
        self._run.finish()


def check_trackers(config: Trackers) -> None:
    """Raises an InputError if a configured tracker's library is not installed."""
    for name in ("tensorboard", "wandb"):
        if getattr(config, name) and not find_spec(name):
            raise InputError(f'trackers.{name} needs its library: pip install "xdapo[{name}]"')


class TrackerWriter:
    """Writes each metrics row to every configured tracker, without waiting for them."""

    def __init__(self, config: Trackers, run: Path, experiment: dict[str, Any], next_step: int):
        self._threads = []
        if config.tensorboard:
            self._threads.append(
                _TrackerThread("TensorBoard", partial(TensorBoard, run, next_step))
            )
        if config.wandb:
            open_tracker = partial(WeightsAndBiases, run, config.wandb, experiment)
            self._threads.append(_TrackerThread("Weights & Biases", open_tracker))

    def write(self, step: int, row: Metrics) -> None:
        shown = {k: v for k, v in row.items() if k != "step" and not k.startswith("update/")}
        values = {key: value for key, value in shown.items() if value is not None}
        for thread in self._threads:
            thread.submit(lambda tracker: tracker.write(step, values))

    async def close(self) -> None:
        """Closes the trackers, and gives up on any that takes too long."""
        if not self._threads:
            return
        closing = [thread.submit(lambda tracker: tracker.close()) for thread in self._threads]
        _, unfinished = await asyncio.wait(closing, timeout=_CLOSE_S)
        if unfinished:
            log.warning("a tracker did not finish in %d s; metrics.jsonl is whole", _CLOSE_S)
        for thread in self._threads:
            thread.close()


class _TrackerThread:
    """Calls one tracker on its own thread, and warns once for each streak of failures."""

    def __init__(self, name: str, open_tracker: Callable[[], Tracker]) -> None:
        self._thread = WorkThread("xdapo-tracker")
        self._name = name
        self._open_tracker = open_tracker
        self._tracker: Tracker | None = None
        self._is_failing = False

    def submit(self, action: Callable[[Tracker], None]) -> asyncio.Future[None]:
        return self._thread.run(self._attempt, action)

    def close(self) -> None:
        self._thread.close()

    def _attempt(self, action: Callable[[Tracker], None]) -> None:
        try:
            if self._tracker is None:  # also after a failure to open it
                self._tracker = self._open_tracker()
            action(self._tracker)
            self._is_failing = False
        except Exception as error:
            if not self._is_failing:
                log.warning("%s failed, and training goes on: %s", self._name, format_error(error))
            self._is_failing = True

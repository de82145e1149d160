"""TensorBoard and Weights & Biases. Each has a thread, so its faults and stalls are its own."""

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
from xdapo.errors import InputError, describe
from xdapo.monitor.secrets import without_secrets
from xdapo.types import Metrics
from xdapo.utils.threads import WorkThread

_CLOSE_S = 30

log = logging.getLogger(__name__)


class Sink(Protocol):
    def write(self, step: int, values: dict[str, float]) -> None: ...

    def close(self) -> None: ...


class TensorBoard:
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
    for name in ("tensorboard", "wandb"):
        if getattr(config, name) and not find_spec(name):
            raise InputError(f'trackers.{name} needs its library: pip install "xdapo[{name}]"')


class TrackerWriter:
    def __init__(self, config: Trackers, run: Path, experiment: dict[str, Any], next_step: int):
        self._feeds = []
        if config.tensorboard:
            self._feeds.append(_Feed("TensorBoard", partial(TensorBoard, run, next_step)))
        if config.wandb:
            opener = partial(WeightsAndBiases, run, config.wandb, experiment)
            self._feeds.append(_Feed("Weights & Biases", opener))

    def write(self, step: int, row: Metrics) -> None:
        shown = {k: v for k, v in row.items() if k != "step" and not k.startswith("update/")}
        values = {key: value for key, value in shown.items() if value is not None}
        for feed in self._feeds:
            feed.submit(lambda sink: sink.write(step, values))

    async def close(self) -> None:
        if ends := [feed.submit(lambda sink: sink.close()) for feed in self._feeds]:
            if (await asyncio.wait(ends, timeout=_CLOSE_S))[1]:
                log.warning("a tracker did not finish in %d s; metrics.jsonl is whole", _CLOSE_S)
            for feed in self._feeds:
                feed.thread.close()


class _Feed:
    def __init__(self, name: str, opener: Callable[[], Sink]) -> None:
        self.thread = WorkThread("xdapo-sink")
        self._name = name
        self._opener = opener
        self._sink: Sink | None = None
        self._is_failing = False

    def submit(self, action: Callable[[Sink], None]) -> asyncio.Future[None]:
        return self.thread.run(self._attempt, action)

    def _attempt(self, action: Callable[[Sink], None]) -> None:
        try:
            self._sink = self._sink or self._opener()
            action(self._sink)
            self._is_failing = False
        except Exception as error:
            if not self._is_failing:
                log.warning("%s failed, and training goes on: %s", self._name, describe(error))
            self._is_failing = True

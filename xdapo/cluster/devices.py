"""What a run knows of its trainer and engine, wherever they are."""

from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Protocol

from xdapo.engine.protocol import Engine
from xdapo.report.metrics import Metrics
from xdapo.rollout import Group


class Trainer(Protocol):
    async def step(self, groups: list[Group], lr: float) -> Metrics: ...

    async def has_learnt(self) -> bool:
        """Whether any update had a gradient. Like `export`, it waits for a running step."""

    async def export(self, folder: Path) -> None: ...

    def abandon(self) -> None:
        """Ends a running step at its next pack."""


class Devices(Protocol):
    @property
    def trainer(self) -> Trainer: ...

    @property
    def engine(self) -> Engine: ...

    async def start(self) -> None: ...

    def trainer_turn(self) -> AbstractAsyncContextManager[None]:
        """Around a step and its `load`. Engines that share the trainer's devices give them up."""

    async def load(self, version: int) -> Metrics:
        """The engine, which must be idle, generates from the trainer's weights from now on."""

    async def failure(self) -> BaseException:
        """Returns only if something that the run cannot do without is lost."""

    async def stop_engines(self) -> None: ...

    def close(self) -> None: ...

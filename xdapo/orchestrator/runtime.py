"""What a run knows of its trainer and engine, wherever they are."""

from contextlib import AbstractAsyncContextManager
from typing import Protocol

from xdapo.engine.protocol import Engine
from xdapo.trainer.protocol import Trainer
from xdapo.types import Metrics


class Runtime(Protocol):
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

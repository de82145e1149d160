"""A runtime owns the trainer and the engines: on one device (`local_runtime.py`), or on Ray."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
    nullcontext,
)
from pathlib import Path
from typing import Any, Protocol, TypeVar

from xdapo.cluster.connection import connect
from xdapo.engine.protocol import Engine
from xdapo.orchestrator.local_runtime import LocalRuntime
from xdapo.resources.spec import RuntimeSpec
from xdapo.trainer.protocol import Trainer
from xdapo.types import Metrics
from xdapo.utils.tasks import cancel_all, run_to_completion

T = TypeVar("T")


class Runtime(Protocol):
    """What the orchestrator knows of its trainer and engines, wherever they run."""

    @property
    def trainer(self) -> Trainer: ...

    @property
    def engine(self) -> Engine: ...

    async def start(self) -> None:
        """Returns once the trainer and the engines hold the model's initial weights."""

    def training(self) -> AbstractAsyncContextManager[None]:
        """Wraps a step and its weight sync. Engines on the trainer's devices sleep meanwhile."""

    async def sync_weights(self, version: int) -> Metrics:
        """Gives the trainer's weights to the engines, which must be idle, as `version`."""

    async def wait_for_failure(self) -> BaseException:
        """Returns only if something that the run cannot do without is lost, with the cause."""

    async def stop_engines(self) -> None:
        """Ends all generation. The trainer still answers, so that the run can be saved."""

    async def close(self) -> None:
        """Ends the runtime's own threads and tasks."""


def join_cluster(spec: RuntimeSpec) -> AbstractContextManager[None]:
    """Joins or starts Ray, if the run needs it. `open_runtime` goes inside this block."""
    if spec.placement.on_ray:
        return connect(on_gpu=spec.hardware.device.type == "cuda")
    return nullcontext()


@asynccontextmanager
async def open_runtime(spec: RuntimeSpec, logs: Path) -> AsyncIterator[Runtime]:
    """Builds the runtime that the placement calls for, and closes it at the end."""
    runtime: Runtime
    if spec.placement.on_ray:
        from xdapo.cluster.runtime import RayRuntime  # a run on one device never imports Ray

        runtime = RayRuntime(spec, logs)
    else:
        runtime = await LocalRuntime.create(spec, logs)
    try:
        yield runtime
    finally:
        await run_to_completion(runtime.close())


async def supervise(runtime: Runtime, work: Coroutine[Any, Any, T]) -> T:
    """Runs `work`, but cancels it and raises the cause if the runtime fails first."""
    task, failure = asyncio.create_task(work), asyncio.create_task(runtime.wait_for_failure())
    try:
        await asyncio.wait([task, failure], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise failure.result()
        return task.result()
    finally:
        await run_to_completion(cancel_all(task, failure))

"""The actor that runs one engine."""

import asyncio
from contextlib import suppress
from functools import partial

import torch

from xdapo.cluster.base_actor import BaseActor
from xdapo.cluster.weight_transfer.channel import Channel
from xdapo.cluster.weight_transfer.stream import Manifest, receive_weights
from xdapo.config import VLLM
from xdapo.engine.backend import EngineBackend, EngineSetup
from xdapo.engine.embedded.backend import EmbeddedBackend
from xdapo.engine.protocol import Request
from xdapo.engine.serving import ServingEngine
from xdapo.engine.step_costs import StepCostRecorder
from xdapo.engine.vllm.backend import VllmBackend
from xdapo.model.checksum import Checksums
from xdapo.model.source import find_model
from xdapo.types import Generation

_HEARTBEAT_S = 1.0


class EngineActor(BaseActor):
    """Runs one engine, embedded or vLLM. The launcher drives it through a `Replica`."""

    async def start(self, setup: EngineSetup) -> None:
        self.backend = await self.thread.run(self._build, setup)
        self._engine = ServingEngine(self.backend.scheduler, self.thread, setup.config.stall_s)
        self._tasks: dict[asyncio.Task[Generation], int] = {}
        self._has_results = asyncio.Event()

    def _build(self, setup: EngineSetup) -> EngineBackend:
        source = find_model(setup.model, needs_weights=False)
        if isinstance(setup.config, VLLM):
            return VllmBackend(setup, source, self.address)
        return EmbeddedBackend(
            source.without_weights(torch.device("cuda" if setup.on_gpu else "cpu"), setup.dtype),
            setup.config,
            setup.max_length,
            source.decode,
            setup.records_routes,
            setup.model,
            has_weights=False,
        )

    async def submit(self, requests: dict[int, Request]) -> None:
        """Starts these requests, whose results `collect` returns under the same ids."""
        for request_id, request in requests.items():
            task = asyncio.create_task(self._engine.generate(request))
            task.add_done_callback(lambda _: self._has_results.set())
            self._tasks[task] = request_id
        await asyncio.sleep(0)  # they reach the engine before any later `interrupt`

    async def collect(self) -> dict[int, Generation]:
        """Returns what has finished or been interrupted. It answers within a second regardless."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._has_results.wait(), _HEARTBEAT_S)
        self._has_results.clear()
        return {self._tasks.pop(task): task.result() for task in list(self._tasks) if task.done()}

    async def interrupt(self) -> None:
        await self._engine.interrupt()

    async def cost_recorder(self) -> StepCostRecorder:
        return self._engine.cost_recorder

    async def sleep(self) -> None:
        await self.thread.run(self.backend.sleep)

    async def receive_weights(
        self, manifest: Manifest, channels: list[Channel], version: int
    ) -> list[Checksums]:
        """Loads the weights that the ranks send, and returns each of its workers' checksums."""
        await self._engine.begin_version(version)
        return await self.thread.run(
            self.backend.load, partial(receive_weights, manifest, channels)
        )

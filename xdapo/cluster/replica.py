"""One engine process, as the launcher sees it, from its start to its failure.

Its poller waits for the actor's next results or heartbeat. Any call that fails or is too slow
retires the replica: the process is killed, and its requests come back with no tokens.
"""

import asyncio
import itertools
from collections.abc import Callable, Coroutine
from typing import Any

from xdapo.cluster.actor_handle import ActorHandle
from xdapo.cluster.weight_transfer.channel import Channel
from xdapo.engine.backend import EngineSetup
from xdapo.engine.protocol import Request
from xdapo.engine.step_costs import StepCostRecorder
from xdapo.errors import XdapoError
from xdapo.types import EMPTY_GENERATION, Generation

PendingRequest = tuple[Request, asyncio.Future[Generation]]

_MARGIN_S = 5.0  # so that an engine which can report its own stall does


class Replica:
    """The launcher's side of one engine actor: its open requests, its channels and its health."""

    def __init__(
        self,
        actor: ActorHandle,
        channels: dict[int, Channel],
        stall_s: float,
        on_results: Callable[[], None],
    ) -> None:
        self.actor = actor
        self.channels = channels  # by device
        self.failure: asyncio.Future[XdapoError] = asyncio.Future()
        self.is_serving = False  # it holds the current weights, and they are checked
        self.has_weights = False  # of any version
        self._timeout_s = stall_s + _MARGIN_S
        self._on_results = on_results
        self._results: dict[int, asyncio.Future[Generation]] = {}
        self._request_ids = itertools.count()
        self._in_order = asyncio.Lock()  # an async actor may run its calls in any order
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def requests(self) -> int:
        return len(self._results)

    async def start(self, setup: EngineSetup, timeout_s: float, seen_warnings: set[str]) -> None:
        await self.try_call("start", setup, timeout_s=timeout_s)
        if not self.failure.done():
            self._spawn(self._poll())
            self._spawn(self.actor.relay_warnings(seen_warnings, self._timeout_s))

    def submit(self, pending: list[PendingRequest]) -> None:
        """Sends requests to the engine. Each one's future gets its generation."""
        requests = {}
        for request, result in pending:
            request_id = next(self._request_ids)
            requests[request_id], self._results[request_id] = request, result
        self._spawn(self._call_in_order("submit", requests))
        if self.failure.done():
            self._return_requests()

    async def interrupt(self) -> None:
        """Makes every open request return the tokens that it has so far."""
        if self.failure.done():
            return
        results = list(self._results.values())
        await asyncio.wait([self._spawn(self._call_in_order("interrupt")), *results])

    async def sleep(self) -> None:
        """Frees the engine's memory. It serves again after the next weight sync."""
        self.is_serving = False
        await asyncio.wait([self._spawn(self._call_in_order("sleep"))])

    async def cost_recorder(self) -> StepCostRecorder | None:
        cost_recorder: StepCostRecorder | None = await self.try_call(
            "cost_recorder", timeout_s=self._timeout_s
        )
        return cost_recorder

    async def try_call(self, method: str, *arguments: Any, timeout_s: float | None = None) -> Any:
        """Returns the result of a call on the actor, or None if the replica has failed."""
        call = self.actor.call(method, *arguments, timeout_s=timeout_s)
        task = self._spawn(call)
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
        return None if self.failure.done() else task.result()

    def retire(self, cause: XdapoError) -> None:
        """Kills the engine for good. Its open requests come back with no tokens."""
        if not self.failure.done():
            self.failure.set_result(cause)
            self.is_serving = False
            self.actor.kill()
            for task in self._tasks:
                task.cancel()
            self._return_requests()

    def _return_requests(self) -> None:
        for request_id in list(self._results):
            self._answer(request_id, EMPTY_GENERATION)

    def _answer(self, request_id: int, generation: Generation) -> None:
        if not (result := self._results.pop(request_id)).cancelled():
            result.set_result(generation)

    async def _call_in_order(self, method: str, *arguments: Any) -> None:
        async with self._in_order:
            await self.actor.call(method, *arguments, timeout_s=self._timeout_s)

    async def _poll(self) -> None:
        while True:
            generations = await self.actor.call("collect", timeout_s=self._timeout_s)
            for request_id, generation in generations.items():
                if generation.error:
                    raise self.actor.error(f"failed with {generation.error}")
                self._answer(request_id, generation)
            if generations:
                self._on_results()

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Starts a task whose failure retires the replica."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    def _on_task_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.retire(error if isinstance(error, XdapoError) else self.actor.error(repr(error)))

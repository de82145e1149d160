"""One engine process, as the launcher sees it, from its start to its failure.

Its pump waits for the actor's next results or heartbeat. Any call that fails or is too slow
retires the replica: the process is killed, and its requests come back with no tokens.
"""

import asyncio
import itertools
from collections.abc import Callable
from typing import Any

from xdapo.cluster.actor_handle import ActorHandle
from xdapo.cluster.weight_sync.channel import Channel
from xdapo.engine.backend import EngineSetup
from xdapo.engine.protocol import Request
from xdapo.errors import XdapoError
from xdapo.types import NOTHING, Generation

Order = tuple[Request, asyncio.Future[Generation]]

_MARGIN_S = 5.0  # so that an engine which can report its own stall does


class Replica:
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
        self._timeout_s = stall_s + _MARGIN_S
        self._on_results = on_results
        self._results: dict[int, asyncio.Future[Generation]] = {}
        self._tickets = itertools.count()
        self._in_order = asyncio.Lock()  # an async actor may run its calls in any order
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def requests(self) -> int:
        return len(self._results)

    async def start(self, setup: EngineSetup, timeout_s: float, seen_notices: set[str]) -> None:
        await asyncio.wait([self._spawn(self.actor.call("start", setup, timeout_s=timeout_s))])
        if not self.failure.done():
            self._spawn(self._pump())
            self._spawn(self.actor.relay_notices(seen_notices, self._timeout_s))

    def submit(self, orders: list[Order]) -> None:
        requests = {}
        for request, result in orders:
            ticket = next(self._tickets)
            requests[ticket], self._results[ticket] = request, result
        self._spawn(self._ordered("submit", requests))
        if self.failure.done():
            self._give_back()

    async def interrupt(self) -> None:
        if self.failure.done():
            return
        results = list(self._results.values())
        await asyncio.wait([self._spawn(self._ordered("interrupt")), *results])

    async def sleep(self) -> None:
        self.is_serving = False
        await asyncio.wait([self._spawn(self._ordered("sleep"))])

    async def meter(self) -> Any:
        return await self.attempt("meter", timeout_s=self._timeout_s)

    async def attempt(self, method: str, *arguments: Any, timeout_s: float | None = None) -> Any:
        """The result of a call, or None if the replica has failed."""
        call = self.actor.call(method, *arguments, timeout_s=timeout_s)
        await asyncio.wait([task := self._spawn(call)])
        return None if self.failure.done() else task.result()

    def retire(self, cause: XdapoError) -> None:
        if not self.failure.done():
            self.failure.set_result(cause)
            self.is_serving = False
            self.actor.kill()
            for task in self._tasks:
                task.cancel()
            self._give_back()

    def _give_back(self) -> None:
        for ticket in list(self._results):
            self._answer(ticket, NOTHING)

    def _answer(self, ticket: int, generation: Generation) -> None:
        if not (result := self._results.pop(ticket)).cancelled():
            result.set_result(generation)

    async def _ordered(self, method: str, *arguments: Any) -> None:
        async with self._in_order:
            await self.actor.call(method, *arguments, timeout_s=self._timeout_s)

    async def _pump(self) -> None:
        while True:
            generations = await self.actor.call("collect", timeout_s=self._timeout_s)
            for ticket, generation in generations.items():
                if generation.error:
                    raise self.actor.error(f"failed with {generation.error}")
                self._answer(ticket, generation)
            if generations:
                self._on_results()

    def _spawn(self, work: Any) -> asyncio.Task[Any]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.retire(error if isinstance(error, XdapoError) else self.actor.error(repr(error)))

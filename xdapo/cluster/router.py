"""Several engines as one: a group goes whole to the engine with the fewest requests.

Groups wait here, lowest number first, while every engine is full or none is serving. So an engine
that finishes early, or a new one, takes the next.
"""

import asyncio
from collections import defaultdict

from xdapo.cluster.assignment import assign
from xdapo.cluster.replica import PendingRequest, Replica
from xdapo.engine.protocol import Request
from xdapo.errors import RunError
from xdapo.types import EMPTY_GENERATION, Generation


class Router:
    """Implements `Engine` over several replicas."""

    def __init__(self, max_requests: int) -> None:
        self.replicas: dict[int, Replica] = {}  # by the engine's index
        self._max_requests = max_requests
        self._waiting: defaultdict[int, list[PendingRequest]] = defaultdict(list)  # by group

    async def generate(self, request: Request) -> Generation:
        loop = asyncio.get_running_loop()
        if request.group not in self._waiting:  # by then its siblings are here too
            loop.call_soon(self.dispatch)
        result: asyncio.Future[Generation] = loop.create_future()
        self._waiting[request.group].append((request, result))
        return await result

    def dispatch(self) -> None:
        """Hands waiting groups to the engines that have room."""
        if self._waiting:
            loads = {index: r.requests for index, r in self.replicas.items() if r.is_serving}
            for index, pending in assign(self._waiting, loads, self._max_requests):
                self.replicas[index].submit(pending)

    async def interrupt(self) -> None:
        while self._waiting:
            for _, result in self._waiting.popitem()[1]:
                if not result.cancelled():
                    result.set_result(EMPTY_GENERATION)
        await asyncio.gather(*(r.interrupt() for r in self.replicas.values() if r.is_serving))

    async def close(self) -> None:
        for replica in self.replicas.values():
            replica.retire(RunError("the run has ended"))

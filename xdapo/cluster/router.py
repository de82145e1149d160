"""Several engines as one: a group goes whole to the engine with the fewest requests.

Groups wait here, lowest number first, while every engine is full or none is serving. So an engine
that finishes early, or a new one, takes the next.
"""

import asyncio
from collections import defaultdict

from xdapo.cluster.replica import Order, Replica
from xdapo.engine.protocol import Request
from xdapo.errors import RunError
from xdapo.rollout import NOTHING, Generation


class Router:
    def __init__(self, max_requests: int) -> None:
        self.replicas: dict[int, Replica] = {}  # by the engine's index
        self._max_requests = max_requests
        self._waiting: defaultdict[int, list[Order]] = defaultdict(list)  # by group

    async def generate(self, request: Request) -> Generation:
        loop = asyncio.get_running_loop()
        if request.group not in self._waiting:  # by then its siblings are here too
            loop.call_soon(self.dispatch)
        result: asyncio.Future[Generation] = loop.create_future()
        self._waiting[request.group].append((request, result))
        return await result

    def dispatch(self) -> None:
        loads = {r: r.requests for r in self.replicas.values() if r.is_serving}
        if (
            not self._waiting
            or min(loads.values(), default=self._max_requests) >= self._max_requests
        ):
            return
        parcels: defaultdict[Replica, list[Order]] = defaultdict(list)
        for group in sorted(self._waiting):
            replica = min(loads, key=loads.__getitem__)
            if loads[replica] >= self._max_requests:
                break
            orders = self._waiting.pop(group)
            parcels[replica] += orders
            loads[replica] += len(orders)
        for replica, orders in parcels.items():
            replica.submit(orders)

    async def interrupt(self) -> None:
        while self._waiting:
            for _, result in self._waiting.popitem()[1]:
                if not result.cancelled():
                    result.set_result(NOTHING)
        await asyncio.gather(*(r.interrupt() for r in self.replicas.values() if r.is_serving))

    async def close(self) -> None:
        for replica in self.replicas.values():
            replica.retire(RunError("the run has ended"))

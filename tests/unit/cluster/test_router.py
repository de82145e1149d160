"""Which engine a group goes to."""

import asyncio

from generation import request

from xdapo.cluster.router import Router
from xdapo.types import EMPTY_GENERATION


class FakeReplica:
    """Takes orders as a replica does, and never works on them."""

    def __init__(self):
        self.is_serving, self.orders = True, []

    @property
    def requests(self):
        return len(self.orders)

    def submit(self, orders):
        self.orders += orders

    async def interrupt(self):
        for _, result in self.orders:
            result.set_result(EMPTY_GENERATION)

    def groups(self):
        return [request.group for request, _ in self.orders]


async def test_groups_stay_whole_go_to_the_idlest_engine_and_wait_in_order_for_room():
    router, (a, b, down) = Router(max_requests=4), (FakeReplica(), FakeReplica(), FakeReplica())
    router.replicas, down.is_serving = {0: a, 1: b, 2: down}, False
    groups = [5, 5, 4, 4, 0, 0, 0, 0, 1, 1, 2, 2, 3, 3]
    calls = asyncio.gather(*(router.generate(request(group=group)) for group in groups))
    await asyncio.sleep(0.01)
    assert (a.groups(), b.groups(), down.groups()) == ([0] * 4, [1, 1, 2, 2], [])
    down.is_serving = True
    router.dispatch()
    assert down.groups() == [3, 3, 4, 4]
    await router.interrupt()
    assert await calls == [EMPTY_GENERATION] * len(groups)

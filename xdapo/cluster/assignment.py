"""The router's rule, with no clock or I/O, so that the simulator runs it too."""

import heapq
from typing import TypeVar

T = TypeVar("T")


def assign(
    waiting: dict[int, list[T]], loads: dict[int, int], max_requests: int
) -> list[tuple[int, list[T]]]:
    """Takes groups out of `waiting`, lowest first, and gives each to the least loaded engine."""
    with_room = [(load, engine) for engine, load in loads.items() if load < max_requests]
    if not with_room:
        return []
    heapq.heapify(with_room)
    assigned: dict[int, list[T]] = {}
    for group in sorted(waiting):
        load, engine = with_room[0]
        if load >= max_requests:
            break
        requests = waiting.pop(group)
        assigned.setdefault(engine, []).extend(requests)
        heapq.heapreplace(with_room, (load + len(requests), engine))
    return list(assigned.items())

"""Replays a decoding step as a CUDA graph. Launching its kernels one by one takes far longer."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from xdapo.errors import describe

Step = Callable[[Tensor, Tensor, int], Tensor]  # ids, positions and keys in view, to hidden states

_LEAST_LENGTH = 256

log = logging.getLogger(__name__)


class GraphedSteps:
    """Sizes are rounded up, so that a few graphs serve all steps. They die with their cache."""

    def __init__(self, step: Step, slots: int, length: int, device: torch.device) -> None:
        self.has_failed = False
        self._step = step
        self._most = slots, length
        self._inputs = torch.zeros((2, slots), dtype=torch.long, device=device)
        self._replays: dict[tuple[int, int], Callable[[], Tensor]] = {}
        self._pool: list[Any] = []  # of memory, which the graphs share

    def __call__(self, ids: Tensor, positions: Tensor, length: int) -> Tensor:
        if self.has_failed:
            return self._step(ids, positions, length)
        rows = min(_rounded_up(len(ids)), self._most[0])
        length = min(_rounded_up(max(length, _LEAST_LENGTH)), self._most[1])
        self._inputs.zero_()  # a spare row writes to the start of a slot that is not in use
        self._inputs[:, : len(ids)] = torch.stack([ids, positions])
        if (rows, length) not in self._replays:
            run = partial(self._step, self._inputs[0, :rows], self._inputs[1, :rows], length)
            expected = run()  # also the warm-up. Writing the same keys again does no harm
            try:
                replay = capture(run, self._pool)
                if not (replay() - expected).norm() <= 0.02 * expected.norm():
                    raise RuntimeError("its result is not the plain step's")
            except RuntimeError as error:
                log.warning("the engine goes on without CUDA graphs: %s", describe(error))
                self.has_failed = True
                return run()[: len(ids)]
            self._replays[rows, length] = replay
        return self._replays[rows, length]()[: len(ids)]


def capture(run: Callable[[], Tensor], pool: list[Any]) -> Callable[[], Tensor]:
    graph = torch.cuda.CUDAGraph()
    pool[:] = pool or [torch.cuda.graph_pool_handle()]
    usual_stream = torch.cuda.stream(torch.cuda.current_stream())  # or a failure would leave it
    with usual_stream, torch.cuda.graph(graph, pool[0], capture_error_mode="thread_local"):
        output = run()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


def _rounded_up(size: int) -> int:
    """To the next of 1, 2, 3, 4, 6, 8, 12 and so on."""
    power = 1 << (size - 1).bit_length()
    return power * 3 // 4 if size <= power * 3 // 4 else power

"""Replays a decoding step as a CUDA graph. Launching its kernels one by one takes far longer."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from xdapo.engine.embedded.pages import NULL_PAGE
from xdapo.errors import format_error

# A decoding step: from the rows' token ids, lengths and pages to their hidden states.
Step = Callable[[Tensor, Tensor, Tensor], Tensor]

log = logging.getLogger(__name__)


class GraphedSteps:
    """Keeps a graph for each count of rows, rounded up so that a few serve all steps.

    The step must read its lengths on the device alone. The graphs point into one KV cache, and must
    be dropped with it. If a capture fails or gives a wrong result, all later steps run eagerly.
    """

    def __init__(self, step: Step, max_rows: int, row_pages: int, device: torch.device) -> None:
        self.has_failed = False
        self._step = step
        self._ids, self._lengths = torch.zeros((2, max_rows), dtype=torch.long, device=device)
        self._pages = torch.zeros((max_rows, row_pages), dtype=torch.int32, device=device)
        self._replays: dict[int, Callable[[], Tensor]] = {}
        self._pool: list[Any] = []  # the graphs' shared memory pool, once `capture` makes it

    def __call__(self, ids: Tensor, lengths: Tensor, pages: Tensor) -> Tensor:
        if self.has_failed:
            return self._step(ids, lengths, pages)
        count, width = pages.shape
        rows = min(_rounded_up(count), len(self._ids))
        self._ids[:count], self._lengths[:count], self._pages[:count, :width] = ids, lengths, pages
        if count < rows:  # the spare rows all write one and the same token to the null page
            self._ids[count:rows] = 0
            self._lengths[count:rows] = 1
            self._pages[count:rows, 0] = NULL_PAGE
        if rows not in self._replays:
            run = partial(self._step, self._ids[:rows], self._lengths[:rows], self._pages[:rows])
            expected = run()  # also the warm-up. Writing the same keys again does no harm
            try:
                replay = capture(run, self._pool)
                if not (replay() - expected).norm() <= 0.02 * expected.norm():
                    raise RuntimeError("its result is not the eager step's")
            except RuntimeError as error:
                log.warning("the engine goes on without CUDA graphs: %s", format_error(error))
                self.has_failed = True
                return run()[:count]
            self._replays[rows] = replay
        return self._replays[rows]()[:count]


def capture(run: Callable[[], Tensor], pool: list[Any]) -> Callable[[], Tensor]:
    """Records `run` as a CUDA graph, and returns a function that replays it.

    `pool` holds the handle of the graph's memory pool. If it is empty, a new one is put in it.
    """
    graph = torch.cuda.CUDAGraph()
    if not pool:
        pool.append(torch.cuda.graph_pool_handle())
    # A failed capture would leave its side stream current.
    restore_stream = torch.cuda.stream(torch.cuda.current_stream())
    with restore_stream, torch.cuda.graph(graph, pool[0], capture_error_mode="thread_local"):
        output = run()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


def _rounded_up(size: int) -> int:
    """Rounds up to the next of 1, 2, 3, 4, 6, 8, 12 and so on."""
    power = 1 << (size - 1).bit_length()
    return power * 3 // 4 if size <= power * 3 // 4 else power

"""Stores Adam's moments, beside the weights or in host memory."""

import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from xdapo.errors import RunError

SLICE_ELEMENTS = 2**26  # of each moment, on the device at one time when they are offloaded


class MomentSpan(NamedTuple):
    """Holds the two moments of a span of one flattened weight."""

    weight_index: int
    elements: slice  # of the flattened weight
    exp_avg: Tensor
    exp_avg_sq: Tensor


class Moments:
    """Holds both moments of all of a rank's weights, as the two rows of one allocation."""

    def __init__(self, weights: Sequence[Tensor], offload: bool) -> None:
        self._shapes = [weight.shape for weight in weights]
        self._bounds: list[int] = np.cumsum([0, *(weight.numel() for weight in weights)]).tolist()
        self._device = weights[0].device
        self._offload = offload
        self._rows = torch.zeros(2, self._bounds[-1], device="cpu" if offload else self._device)
        if offload and self._device.type == "cuda":
            _pin(self._rows)
            weakref.finalize(self, _unpin, self._rows).atexit = False

    def by_weight(self) -> tuple[list[Tensor], list[Tensor]]:
        """Returns views of the first and of the second moments, in the shapes of the weights."""
        first, second = (row.tensor_split(self._bounds[1:-1]) for row in self._rows)
        return (
            [part.view(shape) for part, shape in zip(first, self._shapes, strict=True)],
            [part.view(shape) for part, shape in zip(second, self._shapes, strict=True)],
        )

    def on_device(self) -> Iterator[list[MomentSpan]]:
        """Yields the moments on the weights' device, and keeps what the caller writes into them.

        Offloaded moments come a slice at a time, and the others all at once.
        """
        if not self._offload:
            yield self._spans(self._rows, 0)
            return
        total = self._bounds[-1]
        buffer = torch.empty(2, min(total, SLICE_ELEMENTS), device=self._device)
        for start in range(0, total, SLICE_ELEMENTS):
            stored = self._rows[:, start : start + SLICE_ELEMENTS]
            loaded = buffer[:, : stored.shape[1]]
            _copy_rows(stored, loaded)
            yield self._spans(loaded, start)
            _copy_rows(loaded, stored)
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()

    def _spans(self, rows: Tensor, start: int) -> list[MomentSpan]:
        """Splits a slice of the moments, which begins at element `start`, by weight."""
        spans = []
        for index, (begin, end) in enumerate(zip(self._bounds, self._bounds[1:], strict=False)):
            low, high = max(begin, start), min(end, start + rows.shape[1])
            if low < high:
                first, second = rows[:, low - start : high - start]
                spans.append(MomentSpan(index, slice(low - begin, high - begin), first, second))
        return spans


def _copy_rows(source: Tensor, target: Tensor) -> None:
    """Copies one row at a time, since only a contiguous copy needs no staging buffer."""
    for source_row, target_row in zip(source, target, strict=True):
        target_row.copy_(source_row, non_blocking=True)


def _pin(tensor: Tensor) -> None:
    """Locks a tensor's pages in place. `pin_memory` would round its size up to a power of two."""
    if status := int(torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0)):
        raise RunError(
            f"could not pin {tensor.nbytes / 1e9:.1f} GB of host memory for Adam's moments (CUDA "
            f"error {status}): give the job more memory, or set trainer.offload_optimizer=false"
        )


def _unpin(tensor: Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(tensor.data_ptr())

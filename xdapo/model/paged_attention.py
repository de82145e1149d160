"""The reference implementation of decode attention over a paged KV cache: one query per row.

`xdapo.kernels.cuda.paged_attention` is the Triton kernel. Neither reads a slot of the cache outside
its rows' lengths, so the rest may hold anything, NaN included.
"""

from contextlib import nullcontext
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

PAGE_SIZE = 16  # tokens

_BUCKET_TOKENS = 2**16  # bounds the gathered copy of the keys, unless a single row is longer
_BUCKET_SPREAD = 1.5  # the most that a bucket's longest row is of its shortest
# Not cuDNN, which builds a new graph for every key length.
_CUDA_BACKENDS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class _Bucket(NamedTuple):
    """Holds rows of similar lengths, which are padded to the longest of them."""

    rows: Tensor
    slots: Tensor  # [rows * longest]
    mask: Tensor  # [rows, 1, 1, longest], additive


class BlockTable:
    """Says where in the cache each row's tokens are. One serves all the layers of a step."""

    def __init__(self, pages: Tensor, lengths: Tensor, page_size: int) -> None:
        self.pages = pages  # int32 [rows, pages of a row]; anything past a row's length
        self.lengths = lengths  # [rows]: at least 1, since a query's own token counts
        self.page_size = page_size
        self._buckets: dict[tuple[int | None, torch.dtype], list[_Bucket]] = {}

    def slots(self, positions: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        """Returns the indices, among all the cache's tokens, of `positions`: [rows, any]."""
        pages = self.pages[rows].gather(1, positions // self.page_size)
        return pages.long() * self.page_size + positions % self.page_size

    def buckets(self, window: int | None, dtype: torch.dtype) -> list[_Bucket]:
        """Returns the rows, grouped by how many tokens they see. It waits for the device once."""
        if (window, dtype) not in self._buckets:
            visible = self.lengths.clamp(1, window).cpu().numpy()
            order = np.argsort(-visible, kind="stable")
            buckets = []
            while len(order):
                longest = int(visible[order[0]])
                similar = int(np.count_nonzero(visible[order] * _BUCKET_SPREAD >= longest))
                count = min(similar, max(_BUCKET_TOKENS // longest, 1))
                rows = torch.as_tensor(order[:count], device=self.pages.device)
                buckets.append(self._bucket(rows, longest, dtype))
                order = order[count:]
            self._buckets[window, dtype] = buckets
        return self._buckets[window, dtype]

    def _bucket(self, rows: Tensor, longest: int, dtype: torch.dtype) -> _Bucket:
        positions = self.lengths[rows, None] + torch.arange(-longest, 0, device=rows.device)
        mask = torch.zeros_like(positions, dtype=dtype).masked_fill_(positions < 0, -torch.inf)
        # Padding repeats the row's first token: a masked value is still multiplied by its zero.
        slots = self.slots(positions.clamp(min=0), rows)
        return _Bucket(rows, slots.flatten(), mask[:, None, None])


class DecodeAttention(Protocol):
    """Computes one layer's attention in a decoding step, where each row has one new token."""

    def __call__(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        table: BlockTable,
        scale: float,
        window: int | None,
    ) -> Tensor:
        """Returns each row's attention to its last `window` tokens, or to all of them.

        The query and the result are [rows, heads, head size]. The keys and the values are one
        layer's cache: contiguous, and [pages, page size, key heads, head size].
        """


def paged_attention(
    query: Tensor, keys: Tensor, values: Tensor, table: BlockTable, scale: float, window: int | None
) -> Tensor:
    """A `DecodeAttention` that gathers each bucket's keys and calls torch's attention on them."""
    # The query heads of a key head pose as its query positions, so no key is repeated.
    grouped = query.unflatten(1, (keys.shape[2], -1))
    output = grouped.new_empty(grouped.shape)
    with sdpa_kernel(_CUDA_BACKENDS) if query.is_cuda else nullcontext():
        for rows, slots, mask in table.buckets(window, query.dtype):
            key, value = (_gather(cache, slots, len(rows)) for cache in (keys, values))
            output[rows] = scaled_dot_product_attention(
                grouped[rows], key, value, mask, scale=scale
            )
    return output.flatten(1, 2)


def _gather(cache: Tensor, slots: Tensor, rows: int) -> Tensor:
    return cache.flatten(0, 1).index_select(0, slots).unflatten(0, (rows, -1)).transpose(1, 2)

"""Tells whether two processes hold the same tensor.

The tensor's device hashes each block of its bytes to 64 bits: it multiplies the block's 32-bit
words by random 64-bit keys, and sums them modulo 2^64. Two words differ by less than 2^32, so
however two blocks differ, at most one in 2^32 of all choices of odd keys gives them the same sum.
Wider words or keys with a pattern would lose that bound. The host then hashes the sums in order.
"""

import hashlib
from functools import cache

import numpy as np
import torch
from torch import Tensor

Checksums = dict[str, int]  # by the tensor's name

_WORD_BYTES = 4
_BLOCK_WORDS = 1 << 14
_BLOCK_BYTES = _BLOCK_WORDS * _WORD_BYTES
# Blocks hashed at a time, which leaves the checksum as it is. A CPU wants their products to stay
# in its cache, and a GPU wants few launches: these take 1 MiB and 64 MiB.
_CPU_CHUNK_BLOCKS, _GPU_CHUNK_BLOCKS = 8, 512
_INTEGER_TYPES = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def checksum(tensor: Tensor) -> int:
    """Returns a hash of a tensor's dtype, shape and bits, whatever its device and its strides."""
    values = tensor.detach().view(_INTEGER_TYPES[tensor.itemsize])
    digest = hashlib.blake2b(f"{tensor.dtype} {tuple(tensor.shape)}".encode(), digest_size=8)
    digest.update(_block_sums(values).cpu().numpy().tobytes())
    return int.from_bytes(digest.digest(), signed=True)


def _block_sums(values: Tensor) -> Tensor:
    """Returns the keyed sum of each block of an integer tensor, in row-major order."""
    keys, block_size = _keys().to(values.device), _BLOCK_BYTES // values.itemsize
    chunk_blocks = _CPU_CHUNK_BLOCKS if values.is_cpu else _GPU_CHUNK_BLOCKS
    sums = keys.new_empty(-(-values.numel() // block_size))
    products = keys.new_empty(min(len(sums), chunk_blocks), _BLOCK_WORDS)
    for first in range(0, len(sums), chunk_blocks):
        count = min(chunk_blocks, len(sums) - first)
        start, stop = first * block_size, min((first + count) * block_size, values.numel())
        words = _as_blocks(_flat_slice(values, start, stop), count)
        torch.sum(products[:count].copy_(words).mul_(keys), 1, out=sums[first : first + count])
    return sums


def _flat_slice(values: Tensor, start: int, stop: int) -> Tensor:
    """Returns `values.flatten()[start:stop]`, and copies at most three times that much."""
    if values.is_contiguous():
        return values.view(-1)[start:stop]
    row_size = values.numel() // len(values)
    first = start // row_size
    rows = values[first : (stop - 1) // row_size + 1]
    start, stop = start - first * row_size, stop - first * row_size
    if row_size <= stop - start:
        return rows.flatten()[start:stop]
    if len(rows) == 1:
        return _flat_slice(rows[0], start, stop)
    return torch.cat(
        [_flat_slice(rows[0], start, row_size), _flat_slice(rows[1], 0, stop - row_size)]
    )


def _as_blocks(flat: Tensor, count: int) -> Tensor:
    """Returns the values as words, [count, words of a block], with zeros to fill the last block."""
    size, offset = count * _BLOCK_BYTES // flat.itemsize, flat.storage_offset() * flat.itemsize
    if len(flat) < size or flat.stride(0) != 1 or offset % _WORD_BYTES:
        padded = flat.new_zeros(size)
        padded[: len(flat)] = flat
        flat = padded
    return flat.view(torch.int32).view(count, _BLOCK_WORDS)


@cache
def _keys() -> Tensor:
    """Returns a block's keys. They come from a hash, since generators vary between versions."""
    keys = np.frombuffer(hashlib.shake_128(b"xdapo").digest(8 * _BLOCK_WORDS), np.int64)
    return torch.from_numpy(keys | 1)

"""Tells whether two processes hold the same tensor."""

import torch
from torch import Tensor

Checksums = dict[str, int]  # by the tensor's name

_CHUNK_SIZE = (
    1 << 22
)  # values summed at a time, which bounds the memory and ties the sum to the order


def checksum(tensor: Tensor) -> int:
    """Returns a hash of a tensor's bits. They are summed as integers, so all devices agree."""
    integer_type = {1: torch.int8, 2: torch.int16}.get(tensor.itemsize, torch.int32)
    integers = tensor.detach().flatten().view(integer_type)
    sums = [part.sum(dtype=torch.int64) for part in integers.split(_CHUNK_SIZE)]
    return hash(tuple(torch.stack(sums).tolist()))

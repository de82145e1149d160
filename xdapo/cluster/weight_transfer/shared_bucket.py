"""Bytes that two processes on one device both see: CUDA IPC, or a mapped file on a CPU."""

import inspect
import os
import pickle
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor


@contextmanager
def shared_bucket(size: int, device: torch.device) -> Iterator[tuple[Tensor, bytes]]:
    """Yields a new bucket, and a handle with which one other process can open it."""
    if device.type == "cuda":
        bucket = torch.empty(size, dtype=torch.uint8, device=device)
        yield bucket, pickle.dumps(reduce_tensor(bucket)[1])
        return
    with tempfile.NamedTemporaryFile(prefix="xdapo-bucket-") as file:
        handle = os.fsencode(file.name)
        yield open_bucket(handle, size, device), handle


def open_bucket(handle: bytes, size: int, device: torch.device) -> Tensor:
    """Returns the bucket that another process has made, from its handle."""
    if device.type != "cuda":
        return torch.from_file(os.fsdecode(handle), shared=True, size=size, dtype=torch.uint8)
    arguments = inspect.signature(rebuild_cuda_tensor).bind(*pickle.loads(handle)).arguments
    # The two processes see different sets of GPUs, so they number this one differently.
    index = torch.cuda.current_device() if device.index is None else device.index
    bucket: Tensor = rebuild_cuda_tensor(**(arguments | {"storage_device": index}))
    return bucket

"""Streams weights from a rank to an engine's worker, through one bucket of bounded size.

The tensors' bytes run on from bucket to bucket, in the manifest's order. For each bucket the
receiver posts `want`. The sender then fills it, posts `full`, and broadcasts it unless the two
share it. A last `want` says that all was read.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor

from xdapo.cluster.weight_sync.channel import Channel
from xdapo.cluster.weight_sync.shared_bucket import open_bucket, shared_bucket
from xdapo.errors import describe
from xdapo.model.checksum import Checksums, checksum


@dataclass(frozen=True)
class Manifest:
    tensors: dict[str, tuple[tuple[int, ...], torch.dtype]]  # shape and type, by name
    max_bucket_bytes: int

    @property
    def bucket_bytes(self) -> int:
        total = sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.tensors.values())
        return min(total, self.max_bucket_bytes)


def send(
    weights: Iterable[tuple[str, Tensor]],
    manifest: Manifest,
    channels: list[Channel],
    device: torch.device,
    with_checksums: bool,
) -> tuple[Checksums, dict[str, str]]:
    """Returns the checksums, and why each link that failed did. It always walks all the weights."""
    checksums: Checksums = {}
    failures: dict[str, str] = {}

    def on_each_channel(action: Callable[[Channel], object]) -> None:
        for channel in channels:
            try:
                if channel.name not in failures:
                    action(channel)
            except (OSError, RuntimeError) as error:
                failures[channel.name] = describe(error)

    def wait_until_read() -> None:
        on_each_channel(lambda channel: channel.take("want", channel.stall_s))

    def hand_over() -> None:
        _synchronize(device)
        on_each_channel(lambda channel: channel.hand_over(bucket, handle))
        wait_until_read()

    with ExitStack() as stack:
        size, used = manifest.bucket_bytes, 0
        if any(channel.is_shared for channel in channels):
            bucket, handle = stack.enter_context(shared_bucket(size, device))
        else:
            bucket, handle = torch.empty(size, dtype=torch.uint8, device=device), b""
        wait_until_read()
        for name, tensor in weights:
            if with_checksums:
                checksums[name] = checksum(tensor)
            rest = _bytes(tensor.contiguous())
            while count := min(len(rest), size - used):
                bucket[used : used + count] = rest[:count]
                rest, used = rest[count:], (used + count) % size
                if not used:
                    hand_over()
        if used:
            hand_over()
    return checksums, failures


def receive(
    manifest: Manifest, channels: list[Channel], worker: int, device: torch.device
) -> Iterator[tuple[str, Tensor]]:
    """`channels` are an engine's, by worker. Each tensor is new, so the caller may keep it."""
    channel = channels[worker]
    size = used = manifest.bucket_bytes
    bucket = None if channel.is_shared else torch.empty(size, dtype=torch.uint8, device=device)
    for name, (shape, dtype) in manifest.tensors.items():
        tensor = torch.empty(shape, dtype=dtype, device=device)
        rest = _bytes(tensor)
        while len(rest):
            if used == size:
                bucket, used = _next_bucket(channel, bucket, size, device), 0
            assert bucket is not None
            count = min(len(rest), size - used)
            rest[:count] = bucket[used : used + count]
            rest, used = rest[count:], used + count
        yield name, tensor
    _synchronize(device)
    del bucket  # before the sender frees it
    channel.post("want")


def _next_bucket(
    channel: Channel, bucket: Tensor | None, size: int, device: torch.device
) -> Tensor:
    _synchronize(device)
    channel.post("want")
    handle = channel.take("full", channel.store.timeout_s)
    if bucket is None:
        return open_bucket(handle, size, device)
    if not channel.is_shared:
        channel.broadcast(bucket, 1)
    return bucket


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)

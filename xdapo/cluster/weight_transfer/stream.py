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

from xdapo.cluster.weight_transfer.channel import Channel
from xdapo.cluster.weight_transfer.shared_bucket import open_bucket, shared_bucket
from xdapo.errors import format_error
from xdapo.model.checksum import Checksums, checksum


@dataclass(frozen=True)
class Manifest:
    """The tensors that a sync sends, in order. Both ends know it beforehand."""

    tensors: dict[str, tuple[tuple[int, ...], torch.dtype]]  # shape and type, by name
    max_bucket_bytes: int

    @property
    def bucket_bytes(self) -> int:
        total = sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.tensors.values())
        return min(total, self.max_bucket_bytes)


def send_weights(
    weights: Iterable[tuple[str, Tensor]],
    manifest: Manifest,
    channels: list[Channel],
    device: torch.device,
    with_checksums: bool,
) -> tuple[Checksums, dict[str, str]]:
    """Streams the weights over the channels. Returns the checksums, and each channel's error.

    It walks all the weights even if every channel fails, since gathering them is a collective.
    """
    checksums: Checksums = {}
    failures: dict[str, str] = {}

    def on_each_channel(action: Callable[[Channel], object]) -> None:
        for channel in channels:
            try:
                if channel.name not in failures:
                    action(channel)
            except (OSError, RuntimeError) as error:
                failures[channel.name] = format_error(error)

    def wait_until_read() -> None:
        on_each_channel(lambda channel: channel.wait_for_signal("want", channel.stall_s))

    def send_bucket() -> None:
        _synchronize(device)
        on_each_channel(lambda channel: channel.send_bucket(bucket, handle))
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
                rest, used = rest[count:], used + count
                if used == size:
                    send_bucket()
                    used = 0
        if used:
            send_bucket()
    return checksums, failures


def receive_weights(
    manifest: Manifest, channels: list[Channel], worker: int, device: torch.device
) -> Iterator[tuple[str, Tensor]]:
    """Yields the weights that one of an engine's workers is sent, over `channels[worker]`.

    Each tensor is new, so the caller may keep it.
    """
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
    channel.signal_peer("want")


def _next_bucket(
    channel: Channel, bucket: Tensor | None, size: int, device: torch.device
) -> Tensor:
    _synchronize(device)
    channel.signal_peer("want")
    handle = channel.wait_for_signal("full", channel.store.timeout_s)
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

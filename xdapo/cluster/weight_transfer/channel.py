"""The channel from one rank to one worker of an engine. Nothing on it waits for a dead receiver.

Each channel has a process group of its own, so an engine that dies takes no other with it.

An end that waits is blocked on one key of the store, and makes no requests meanwhile. Its peer sets
that key, or the thread that runs its broadcast does. `abandon` sets every such key.
"""

import os
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, get_args

import torch
import torch.distributed as dist
from torch import Tensor

from xdapo.cluster.store import StoreAddress, open_store, open_thread_store

Signal = Literal["want", "full"]

_ABANDONED = "abandoned"
_BROADCAST_ENDED = ("sent", "received")  # by rank in the group

_groups: dict[tuple["Channel", int], Any] = {}  # by channel and rank, kept from sync to sync


@dataclass(frozen=True)
class Channel:
    """Signals through the store, and a two-member process group for the bytes."""

    name: str  # of the receiving process, never used for another
    is_shared: bool  # both ends are on one device, where NCCL allows only one rank
    store: StoreAddress
    stall_s: float  # how long the receiver may keep the sender waiting

    def abandon(self, store: dist.Store) -> None:
        """Marks the receiver as gone, so that the sender need not wait to find that out."""
        for event in (_ABANDONED, *get_args(Signal), *_BROADCAST_ENDED):  # the mark comes first
            store.set(self._key(event), "")

    def signal_peer(self, signal: Signal, value: bytes = b"") -> None:
        open_thread_store(self.store).set(self._key(signal), value)  # type: ignore[arg-type]

    def wait_for_signal(self, signal: Signal, timeout_s: float) -> bytes:
        """Returns the signal's value, or raises if the channel is abandoned or time runs out."""
        self._raise_if_abandoned()
        return self._take(signal, timeout_s, since=time.monotonic())

    def send_bucket(self, bucket: Tensor, handle: bytes) -> None:
        """Tells the receiver that the bucket is full, and broadcasts it unless they share it."""
        self.signal_peer("full", handle)
        if not self.is_shared:
            self.broadcast(bucket, 0)

    def broadcast(self, bucket: Tensor, rank: int) -> None:
        """Broadcasts from the sender, which is rank 0 of the group, to the receiver.

        It runs on a thread that can be left behind, since forming a group cannot be interrupted.
        """
        self._raise_if_abandoned()
        if (self, rank) not in _groups:
            self._close_abandoned_groups()
        done: Future[None] = Future()
        shared, ended, since = open_store(self.store), _BROADCAST_ENDED[rank], time.monotonic()

        def work() -> None:
            try:
                # Held until the end, since whoever drops a gloo group last waits for its work.
                group = self._group(bucket.device, rank)
                group.broadcast(bucket, 0).wait(self._group_timeout)
                done.set_result(None)
            except Exception as error:
                done.set_exception(error.with_traceback(None))  # or it would keep the group
            with suppress(dist.DistError):  # the caller finds out too if the store is gone
                shared.set(self._key(ended), "")

        thread = threading.Thread(target=work, name="xdapo-channel", daemon=True)
        thread.start()
        try:
            while not done.done():  # the key may be left from the broadcast before
                self._take(ended, self.stall_s, since)
            thread.join()
            done.result()
        except (OSError, RuntimeError):
            self._close_group(rank)
            raise

    @property
    def _group_timeout(self) -> timedelta:
        """How long a thread that is left behind can last. Its caller's timeout comes first."""
        return _as_timeout(2 * self.stall_s)

    def _group(self, device: torch.device, rank: int) -> Any:
        if device.type == "cuda":
            torch.cuda.set_device(device)  # each thread has its own
        if (group := _groups.get((self, rank))) is None:
            # A connection of its own, since waiting on one blocks all its other users.
            connection = self.store.connect()
            connection.set_timeout(self._group_timeout)
            make: Any = dist.ProcessGroupGloo
            if device.type == "cuda":
                make = dist.ProcessGroupNCCL
                # Read as a group is made: on an error, close that group and spare the process.
                os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "2"
            store = dist.PrefixStore(self._key("group"), connection)
            group = _groups[self, rank] = make(store, rank, 2, self._group_timeout)
        return group

    def _close_group(self, rank: int) -> None:
        group = _groups.pop((self, rank), None)
        if group is not None and not isinstance(group, dist.ProcessGroupGloo):
            group.abort()  # or NCCL's kernel would spin for ever

    def _close_abandoned_groups(self) -> None:
        """Closes the groups of engines that died between syncs, whose channels never come back."""
        for channel, rank in list(_groups):
            if channel.store == self.store and channel._is_abandoned():
                channel._close_group(rank)

    def _take(self, event: str, timeout_s: float, since: float) -> bytes:
        """Blocks until an event's key is set, and then removes it and returns its value."""
        store, key = open_thread_store(self.store), self._key(event)
        try:
            store.wait([key], _as_timeout(since + timeout_s - time.monotonic()))
        except dist.DistStoreError:
            raise TimeoutError(f"the transfer of weights stalled for {timeout_s:g} s") from None
        value = store.get(key)
        store.delete_key(key)
        self._raise_if_abandoned()  # only now, since the key just removed may be `abandon`'s
        return value

    def _raise_if_abandoned(self) -> None:
        if self._is_abandoned():
            raise ConnectionError("the engine is gone")

    def _is_abandoned(self) -> bool:
        return open_thread_store(self.store).check([self._key(_ABANDONED)])

    def _key(self, event: str) -> str:
        return f"{self.name}/{event}"


def _as_timeout(seconds: float) -> timedelta:
    """Returns a timeout that torch honours: it counts milliseconds in 32 bits, and 0 is none."""
    return timedelta(milliseconds=min(max(1000 * seconds, 1), 2**31 - 1))

"""The channel from one rank to one worker of an engine. Nothing on it waits for a dead receiver.

Each channel has a process group of its own, so an engine that dies takes no other with it.
"""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from xdapo.cluster.store import StoreAddress, open_store

_POLL_S = 0.002

_groups: dict[str, Any] = {}  # by channel, kept from sync to sync


@dataclass(frozen=True)
class Channel:
    """Signals through the store, and a two-member process group for the bytes."""

    name: str  # of the receiving process, never used for another
    is_shared: bool  # both ends are on one device, where NCCL allows only one rank
    store: StoreAddress
    stall_s: float  # how long the receiver may keep the sender waiting

    def abandon(self, store: dist.Store) -> None:
        """Marks the receiver as gone, so that the sender need not wait to find that out."""
        store.set(f"{self.name}/abandoned", "")

    def signal_peer(self, signal: str, value: bytes = b"") -> None:
        open_store(self.store).set(f"{self.name}/{signal}", value)  # type: ignore[arg-type]

    def wait_for_signal(self, signal: str, timeout_s: float) -> bytes:
        store, key = open_store(self.store), f"{self.name}/{signal}"
        self._poll(lambda: store.check([key]), timeout_s)
        value = store.get(key)
        store.delete_key(key)
        return value

    def send_bucket(self, bucket: Tensor, handle: bytes) -> None:
        """Tells the receiver that the bucket is full, and broadcasts it unless they share it."""
        self.signal_peer("full", handle)
        if not self.is_shared:
            self.broadcast(bucket, 0)

    def broadcast(self, bucket: Tensor, rank: int) -> None:
        """Broadcasts from the sender, which is rank 0 of the group, to the receiver.

        It runs on a thread that can be left behind, since forming a group cannot be interrupted.
        """
        done: Future[None] = Future()

        def work() -> None:
            try:
                self._group(bucket.device, rank).broadcast(bucket, 0).wait(self.store.timeout)
                done.set_result(None)
            except Exception as error:
                done.set_exception(error)

        threading.Thread(target=work, name="xdapo-channel", daemon=True).start()
        try:
            self._poll(done.done, self.stall_s)
            done.result()
        except (OSError, RuntimeError):
            if bucket.is_cuda and self.name in _groups:  # or its kernel would spin for ever
                _groups.pop(self.name).abort()
            raise

    def _group(self, device: torch.device, rank: int) -> Any:
        if device.type == "cuda":
            torch.cuda.set_device(device)  # each thread has its own
        if self.name not in _groups:
            # A connection of its own, since waiting on one blocks all its other users.
            store = dist.PrefixStore(f"{self.name}/group", self.store.connect())
            make: Any = dist.ProcessGroupGloo
            if device.type == "cuda":
                make = dist.ProcessGroupNCCL
                # Read as a group is made: on an error, close that group and spare the process.
                os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "2"
            _groups[self.name] = make(store, rank, 2, self.store.timeout)
        return _groups[self.name]

    def _poll(self, is_ready: Callable[[], bool], timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while not is_ready():
            if open_store(self.store).check([f"{self.name}/abandoned"]):
                raise ConnectionError("the engine is gone")
            if time.monotonic() > deadline:
                raise TimeoutError(f"the transfer of weights stalled for {timeout_s:g} s")
            time.sleep(_POLL_S)

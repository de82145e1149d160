"""The launcher's key-value store, where ranks and engines find and signal each other."""

import socket
import threading
from dataclasses import dataclass
from datetime import timedelta
from functools import cache

import torch.distributed as dist

_this_thread = threading.local()


@dataclass(frozen=True)
class StoreAddress:
    """Where the store listens, and how long a client waits for it."""

    host: str
    port: int
    timeout_s: float

    @property
    def timeout(self) -> timedelta:
        return timedelta(seconds=self.timeout_s)

    def connect(self) -> dist.Store:
        return dist.TCPStore(self.host, self.port, timeout=self.timeout)


def serve_store(host: str, timeout_s: float) -> tuple[dist.Store, StoreAddress]:
    """Starts the store on a free port of `host`. By default torch would listen everywhere."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family)
    address = StoreAddress(host, listener.getsockname()[1], timeout_s)
    store = dist.TCPStore(
        host,
        address.port,
        is_master=True,
        timeout=address.timeout,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    return store, address


@cache
def open_store(address: StoreAddress) -> dist.Store:
    """Returns this process's shared connection to the store."""
    return address.connect()


def open_thread_store(address: StoreAddress) -> dist.Store:
    """Returns this thread's own connection to the store, which closes when the thread ends.

    Use it to wait for a key, since a wait blocks all other users of its connection.
    """
    connections: dict[StoreAddress, dist.Store] = vars(_this_thread).setdefault("connections", {})
    if address not in connections:
        connections[address] = address.connect()
    return connections[address]

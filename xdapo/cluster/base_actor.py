"""What the actors of ranks and engines have in common."""

import asyncio
import logging
import os
from pathlib import Path

import psutil
import ray

from xdapo.cluster.node import REAL_HOME
from xdapo.utils.threads import WorkThread


class BaseActor:
    """An actor whose event loop stays free to answer while its one thread computes."""

    def __init__(self, log_file: Path) -> None:
        with log_file.open("ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        print(
            f"process {os.getpid()} on node {ray.get_runtime_context().get_node_id()}", flush=True
        )
        if REAL_HOME in os.environ:  # only Ray itself needs the scratch one
            os.environ["HOME"] = os.environ[REAL_HOME]
        self.address = ray.util.get_node_ip_address()
        # Left alone, gloo and NCCL guess an interface from the machine's name.
        address = "127.0.0.1" if self.address.startswith("127.") else self.address
        for interface, addresses in psutil.net_if_addrs().items():
            if any(item.address == address for item in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
                os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        self.thread = WorkThread("xdapo-compute")
        self._warnings = _WarningCollector()
        logging.getLogger("xdapo").addHandler(self._warnings)

    async def heartbeat(self) -> list[str]:
        """Returns the warnings logged since the last call, after a second. It is the heartbeat."""
        await asyncio.sleep(1)
        return self._warnings.take()


class _WarningCollector(logging.Handler):
    """Keeps the actor's warnings until the launcher asks for them."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self._messages.append(record.getMessage())

    def take(self) -> list[str]:
        return [self._messages.pop(0) for _ in range(len(self._messages))]

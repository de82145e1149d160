"""`status.json`: what the launcher is doing. It is renewed often, so that silence shows a kill."""

import json
import os
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

_HEARTBEAT_S = 10
_SILENCE_S = 90  # allows for a slow file system, and for clocks that differ between machines
_SILENCE_WITHOUT_PROCESS_S = 15  # a container's launcher may be alive though its id is unknown here


def is_silent(status: dict[str, Any]) -> bool:
    """Returns whether the launcher that wrote a status has missed too many of its renewals."""
    updated, pid = status.get("updated"), status.get("pid")
    if not isinstance(updated, int | float):
        return True
    is_local = status.get("host") == socket.gethostname()
    has_gone = is_local and isinstance(pid, int) and not _is_alive(pid)
    return time.time() - updated > (_SILENCE_WITHOUT_PROCESS_S if has_gone else _SILENCE_S)


def _is_alive(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except (psutil.Error, ValueError):
        return False


class Status:
    """Keeps status.json up to date, from a thread that a busy event loop cannot hold up."""

    def __init__(self, run: Path) -> None:
        self._path = run / "status.json"
        self._values: dict[str, Any] = {"state": "running", "activity": "starting"}
        self._values |= {"host": socket.gethostname(), "pid": os.getpid()}
        self._changed = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="xdapo-status", daemon=True)
        self._thread.start()

    def update(self, **values: Any) -> None:
        self._values = self._values | values
        self._changed.set()

    def end(self, state: str, message: str | None = None) -> None:
        self.update(state=state, activity=None, message=message)
        self._thread.join(_HEARTBEAT_S)

    def _beat(self) -> None:
        scratch = self._path.with_name(".status.json.partial")
        while True:
            self._changed.clear()
            values = self._values
            with suppress(OSError):  # a full disk is reported by a write that matters
                scratch.write_text(json.dumps(values | {"updated": time.time()}))
                scratch.replace(self._path)
            if values["state"] != "running":
                return
            self._changed.wait(_HEARTBEAT_S)

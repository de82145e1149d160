"""Runs calls in worker processes. One that misses its deadline is killed, with its children."""

import asyncio
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import cloudpickle

from xdapo.errors import InputError, RunError, format_error
from xdapo.user_code import CONFIG_MODULE
from xdapo.user_code.errors import UserCodeError
from xdapo.user_code.worker import SIZE_BYTES, Call, pack

_START_TIMEOUT_S = 600  # the functions' modules may load a model


class WorkerPool:
    """Starts workers as calls need them. Its caller bounds how many calls run at once."""

    def __init__(self, functions: Sequence[Callable[..., Any]], section: str) -> None:
        self._option = f"{section}.processes"
        if config := sys.modules.get(CONFIG_MODULE):
            cloudpickle.register_pickle_by_value(config)
        try:
            self._greeting = pack([os.path.abspath(path) for path in sys.path]) + pack(functions)
        except Exception as error:
            raise InputError(
                f"{self._option} needs a function that can be pickled, with all that it uses: "
                f"{format_error(error)}. Make that object inside the function, or import the "
                "function from a module beside the config"
            ) from None
        self._idle: list[_Worker] = []
        self._starting = asyncio.Lock()

    async def run(self, call: Call, timeout_s: float) -> Any:
        """Returns the call's result, or raises UserCodeError or TimeoutError."""
        try:
            request = pack((call, timeout_s))
        except Exception as error:
            raise UserCodeError.of(error) from None
        worker = await self._take_worker()
        try:
            reply = await worker.ask(request, timeout_s)
        except BaseException:
            worker.kill()
            raise
        self._idle.append(worker)
        if isinstance(reply, UserCodeError):
            raise reply
        return reply

    async def _take_worker(self) -> "_Worker":
        if not self._idle:
            async with self._starting:  # one at a time, so that quick calls need only a few
                if not self._idle:
                    return await self._start_worker()
        return self._idle.pop()

    async def _start_worker(self) -> "_Worker":
        worker = _Worker()
        try:
            if error := await worker.ask(self._greeting, _START_TIMEOUT_S):
                raise error
        except BaseException as failure:
            worker.kill()
            if isinstance(failure, UserCodeError | TimeoutError):
                cause = str(failure) or f"it took over {_START_TIMEOUT_S} s"
                raise RunError(f"a worker for {self._option} did not start: {cause}") from None
            raise
        return worker

    async def close(self) -> None:
        while self._idle:
            self._idle.pop().kill()


class _Worker:
    """One process of `worker.py`, and the socket to it."""

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        root = str(Path(__file__).parents[2])
        code = (
            f"import sys; sys.path.append({root!r}); import xdapo.user_code.worker as w; w.main()"
        )
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", code, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=2,  # standard output is for a command's results
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C does not reach it, and a kill takes its children
            )

    async def ask(self, request: bytes, timeout_s: float) -> Any:
        """Sends a message, and returns the reply."""
        try:
            async with asyncio.timeout(timeout_s):
                await asyncio.get_running_loop().sock_sendall(self._socket, request)
                return pickle.loads(await self._read(int.from_bytes(await self._read(SIZE_BYTES))))
        except ConnectionError:
            self.kill()
            status = self._process.returncode
            raise UserCodeError(f"its worker process died, with status {status}") from None

    async def _read(self, size: int) -> bytearray:
        received = bytearray()
        while missing := size - len(received):
            if not (part := await asyncio.get_running_loop().sock_recv(self._socket, missing)):
                raise ConnectionResetError
            received += part
        return received

    def kill(self) -> None:
        if self._process.returncode is None:
            with suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._socket.close()

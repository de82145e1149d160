"""The worker process of `processes=True`, which runs one call at a time on its main thread.

It reads pickles from the socket that its argument names: the import path, the functions, and then
each call with its timeout. It answers the functions and each call with a result or an error.
"""

import asyncio
import ctypes
import faulthandler
import inspect
import io
import marshal
import os
import pickle
import signal
import socket
import sys
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, BinaryIO

import cloudpickle

from xdapo.user_code.errors import UserCodeError

SIZE_BYTES = 8  # each message starts with its size
_PR_SET_PDEATHSIG = 1
_ORPHAN_S = 5  # beyond its timeout, after which a call whose launcher has died ends by itself


def _unchanged(value: Any) -> Any:
    return value


@dataclass(frozen=True)
class Call:
    """One call to a user's function."""

    arguments: tuple[Any, ...] = ()
    keywords: Mapping[str, Any] = field(default_factory=dict)
    # Checks the result and makes it plain, where the function ran: a tensor may not travel.
    convert: Callable[[Any], Any] = _unchanged
    function: int = 0  # its place among the functions of a `UserCalls`


class _Pickler(cloudpickle.Pickler):
    """Keeps each function's file name, which errors must show and cloudpickle would drop."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def pack(message: Any) -> bytes:
    """Returns a message as it is sent."""
    _Pickler(buffer := io.BytesIO()).dump(message)
    body = buffer.getvalue()
    return len(body).to_bytes(SIZE_BYTES) + body


def _end_with_children(*_: object) -> None:
    os.killpg(os.getpid(), signal.SIGKILL)  # the pool made this process the leader of its group


def _receive(stream: BinaryIO) -> bytes:
    if not (size := stream.read(SIZE_BYTES)):
        _end_with_children()  # the launcher has gone
    return stream.read(int.from_bytes(size))


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


def main() -> None:
    signal.signal(signal.SIGHUP, _end_with_children)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGHUP)
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.set_inheritable(False)
    stream, runner, directory = connection.makefile("rb"), asyncio.Runner(), os.getcwd()
    sys.path[:] = pickle.loads(_receive(stream))
    try:
        functions = pickle.loads(_receive(stream))
    except BaseException as error:
        connection.sendall(pack(UserCodeError.of(error)))
        return
    connection.sendall(pack(None))
    nowhere = os.open(os.devnull, os.O_WRONLY)
    while True:
        message = _receive(stream)
        try:
            call, timeout_s = pickle.loads(message)
            faulthandler.dump_traceback_later(
                min(timeout_s + _ORPHAN_S, 1e9), file=nowhere, exit=True
            )
            value = functions[call.function](*call.arguments, **call.keywords)
            if inspect.isawaitable(value):
                value = runner.run(_awaited(value))
            reply = pack(call.convert(value))
        except BaseException as error:
            reply = pack(UserCodeError.of(error))
        faulthandler.cancel_dump_traceback_later()
        os.chdir(directory)
        connection.sendall(reply)

"""Blocking work off the event loop, on threads that cannot keep a dying process alive."""

import asyncio
import ctypes
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

_TAKE_UP_S = 0.1
_MANY_THREADS = 512
_PR_FUTEX_HASH, _SET_SLOTS = 78, 1


class WorkThread:
    """Runs calls one at a time, in order. Unlike an executor's, its thread is a daemon."""

    def __init__(self, name: str) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        threading.Thread(target=self._serve, name=name, daemon=True).start()

    def submit(self, function: Callable[..., T], *args: Any) -> Future[T]:
        """Queues a call, from any thread."""
        future: Future[T] = Future()
        self._calls.put((partial(function, *args), future))
        return future

    def run(self, function: Callable[..., T], *args: Any) -> asyncio.Future[T]:
        """Queues a call, and returns a future to await."""
        return asyncio.wrap_future(self.submit(function, *args))

    def run_now(self, function: Callable[..., T], *args: Any) -> asyncio.Future[T]:
        """Does as `run`, but first gives an idle thread a moment to take the call up.

        Thousands of threads that are woken at once would spend all the CPU on polling the GIL.
        """
        taken_up = threading.Lock()
        taken_up.acquire()

        def call() -> T:
            taken_up.release()
            return function(*args)

        result = self.run(call)
        taken_up.acquire(timeout=_TAKE_UP_S)
        return result

    def close(self) -> None:
        """Ends the thread once the queued calls are done."""
        self._calls.put(None)

    def _serve(self) -> None:
        while item := self._calls.get():
            call, future = item
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except (SystemExit, StopIteration) as error:  # neither can cross into asyncio
                    future.set_exception(RuntimeError(repr(error)))
                except BaseException as error:
                    future.set_exception(error)
            del item, call, future  # or a finished call's tensors would live until the next


class ManyThreads:
    """Keeps a process responsive as it comes to have thousands of threads.

    Each thread that waits for the GIL polls it, and Linux 6.16 and later look each wait up in a
    table that is sized by the number of cores. Together those can take all the CPU.
    """

    def __init__(self) -> None:
        self._switch_interval_s = sys.getswitchinterval()
        self._next = _MANY_THREADS

    def adapt(self) -> None:
        """Makes room for the threads that there are now. Call it before starting more."""
        if threading.active_count() < self._next:
            return
        self._next *= 2
        sys.setswitchinterval(max(self._switch_interval_s, self._next * 5e-6))
        if sys.platform == "linux":  # an older kernel refuses it, and does not need it
            ctypes.CDLL(None).prctl(
                _PR_FUTEX_HASH, *map(ctypes.c_ulong, (_SET_SLOTS, 2 * self._next, 0, 0))
            )

    def restore(self) -> None:
        if self._next > _MANY_THREADS:
            sys.setswitchinterval(self._switch_interval_s)


async def in_own_thread(function: Callable[..., T], *args: Any) -> T:
    """Runs a call on a new thread, so that giving up on it holds no other call back."""
    thread = WorkThread("xdapo-call")
    result = thread.run(function, *args)
    thread.close()
    return await result

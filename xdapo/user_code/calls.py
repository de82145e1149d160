"""Calls a user's function, sync or async, with a deadline and a bound on the calls at once."""

import asyncio
import copy
import inspect
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from xdapo.errors import RunError
from xdapo.user_code.errors import CallTimeoutError, UserCodeError, user_line
from xdapo.user_code.pool import WorkerPool
from xdapo.user_code.watchdog import GRACE_S, watched
from xdapo.user_code.worker import Call
from xdapo.utils.threads import ManyThreads, WorkThread, in_own_thread

_MIN_WAIT_S = 0.05  # a clock can stand still just short of the deadline


@dataclass(frozen=True)
class Limits:
    """How a user's functions are run. A config section with these three fields gives them."""

    section: str | None  # its name, for messages; None if the user cannot set them
    workers: int
    timeout_s: float
    processes: bool | None = False  # None: the section has no such field

    @property
    def deadline(self) -> str:
        """The time limit, with the field that sets it."""
        field = f" ({self.section}.timeout_s)" if self.section else ""
        return f"{self.timeout_s:g} s{field}"

    @property
    def advice(self) -> str:
        """What to do about a call that does not end."""
        if not self.section or self.processes is None:
            return ""
        return f"With {self.section}.processes=True, a timeout ends such a call."


class UserCalls:
    """Runs calls to some functions of the user's, which share one set of limits."""

    def __init__(self, functions: Sequence[Callable[..., Any]], limits: Limits) -> None:
        self._functions = functions
        self._limits = limits
        self._slots = asyncio.Semaphore(limits.workers)
        self._threads = ManyThreads()
        self._pool = WorkerPool(functions, limits.section or "") if limits.processes else None
        # Calls that nobody waits for any more, but that still run and so keep their slots.
        self._abandoned: dict[asyncio.Task[Any], _LocalCall] = {}

    async def run(self, call: Call) -> Any:
        """Returns the call's result, or raises UserCodeError. The function gets its own copies."""
        if not self._pool:
            return await self.run_here(self._functions[call.function], call)
        await self._take_slot()
        try:
            return await self._pool.run(call, self._limits.timeout_s)
        except TimeoutError:
            raise CallTimeoutError(f"TimeoutError: no result in {self._limits.deadline}") from None
        finally:
            self._slots.release()

    async def _take_slot(self) -> None:
        """Waits for a free slot, and ends the run if only calls that never end hold them."""
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(GRACE_S):
                    await self._slots.acquire()
                    return
            long_ago = time.monotonic() - self._limits.timeout_s - GRACE_S
            stuck = [call for call in self._abandoned.values() if call.started < long_ago]
            if len(stuck) == self._limits.workers:
                where = stuck[0].current_line()
                raise RunError(
                    f"all {self._limits.workers} workers are stuck in calls that gave no result in "
                    f"{self._limits.deadline}, such as at {where}. {self._limits.advice}"
                )

    async def run_here(
        self,
        function: Callable[..., Any],
        call: Call,
        thread: WorkThread | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> Any:
        """Runs a call in this process. Its slot is free only once it has really ended.

        A sync function runs on `thread`, or else on a new one. The timeout goes by `clock`.
        """
        await self._take_slot()
        self._threads.adapt()
        running = _LocalCall(function, call, self._limits, thread)
        task = asyncio.create_task(running.result())
        task.add_done_callback(self._release)
        deadline = clock() + self._limits.timeout_s
        try:
            while not task.done() and (left_s := deadline - clock()) > 0:
                await asyncio.wait([task], timeout=max(left_s, _MIN_WAIT_S))
        finally:
            if not task.done():
                self._abandoned[task] = running
                if not running.is_on_thread:
                    task.cancel()
                running.is_abandoned = True
        if not task.done():
            cause = f"TimeoutError: no result in {self._limits.deadline}"
            raise CallTimeoutError(cause, running.current_line())
        return task.result()

    def _release(self, task: asyncio.Task[Any]) -> None:
        self._abandoned.pop(task, None)
        self._slots.release()
        if not task.cancelled():
            task.exception()  # or asyncio would complain of one that came too late to matter

    async def close(self) -> None:
        """Ends the worker processes, and gives up on the calls that still run."""
        for task in list(self._abandoned):
            task.cancel()
        self._threads.restore()
        if self._pool:
            await self._pool.close()


class _LocalCall:
    """One call in the launcher: on a thread of its own, and for an async result on the loop."""

    def __init__(
        self, function: Callable[..., Any], call: Call, limits: Limits, thread: WorkThread | None
    ) -> None:
        self.started = time.monotonic()
        self.is_on_thread = False
        self.is_abandoned = False
        self._function = function
        self._call = call
        self._limits = limits
        self._run_on_thread = thread.run_now if thread else in_own_thread
        self._thread: int | None = None
        self._coroutine: Coroutine[Any, Any, Any] | None = None

    async def result(self) -> Any:
        call = self._call
        try:
            with watched(self._limits.timeout_s, self._limits.advice, self._blocks_loop):
                if inspect.iscoroutinefunction(self._function):
                    call = _own_copy(call)
                    value = self._function(*call.arguments, **call.keywords)
                else:
                    self.is_on_thread = True
                    call, value = await self._run_on_thread(self._in_user_thread)
                    self.is_on_thread = False
                if inspect.isawaitable(value) and not self.is_abandoned:
                    self._coroutine = self._in_user_coroutine(value, call)
                    return await self._coroutine
                return value
        except UserCodeError:
            raise
        except BaseException as error:  # SystemExit would end the loop, and a cancellation hide
            if (task := asyncio.current_task()) and task.cancelling():
                raise asyncio.CancelledError from None
            raise UserCodeError.of(error) from None

    def _in_user_thread(self) -> tuple[Call, Any]:
        self._thread = threading.get_ident()
        try:
            call = _own_copy(self._call)
            value = self._function(*call.arguments, **call.keywords)
            # Converting runs the user's code too, if the value is a generator.
            return call, value if inspect.isawaitable(value) else call.convert(value)
        except BaseException as error:
            raise UserCodeError.of(error) from None

    async def _in_user_coroutine(self, awaitable: Awaitable[Any], call: Call) -> Any:
        return call.convert(await awaitable)

    def _blocks_loop(self) -> bool:
        return bool(self._coroutine and self._coroutine.cr_running)  # type: ignore[attr-defined]

    def current_line(self) -> str:
        """Returns the user's line at which the call is now."""
        if self.is_on_thread:
            frame = sys._current_frames().get(self._thread or 0)
            return user_line(traceback.extract_stack(frame)) if frame else ""
        frames, waiting = [], self._coroutine
        while frame := getattr(waiting, "cr_frame", None):
            frames.append((frame, frame.f_lineno))
            waiting = getattr(waiting, "cr_await", None)
        return user_line(traceback.StackSummary.extract(iter(frames)))


def _own_copy(call: Call) -> Call:
    """Returns a call whose values the function may change. An environment's turn is only text."""
    is_text = not call.keywords and all(isinstance(value, str) for value in call.arguments)
    return call if is_text else copy.deepcopy(call)


def call_on_loop(function: Callable[..., Any], argument: Any, timeout_s: float) -> Any:
    """Calls a function that must be quick, such as a filter, without leaving the event loop."""
    try:
        with watched(timeout_s, "", blocks_loop=lambda: True):
            return _in_user_function(function, copy.deepcopy(argument))
    except BaseException as error:
        raise UserCodeError.of(error) from None


def _in_user_function(function: Callable[..., Any], argument: Any) -> Any:
    return function(argument)

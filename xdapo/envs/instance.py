"""Makes one instance of a user's environment, calls its methods, and sees that it is closed."""

import asyncio
import inspect
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from xdapo.user_code.calls import UserCalls
from xdapo.user_code.errors import UserCodeError, report
from xdapo.user_code.worker import Call
from xdapo.utils.threads import WorkThread

_BUSY_S = 2.0  # how long `close` waits for a call that was given up on
_SEEDING_WAIT_S = 0.05
_seeding = threading.Lock()


class Instance:
    """Holds a user's object. Its sync methods all run on one thread, as SQLite needs."""

    def __init__(self, calls: UserCalls) -> None:
        self.object: Any = None
        self._calls = calls
        self._thread = WorkThread("xdapo-environment")
        self._is_in_call = False  # it stays set if the call times out or is cancelled

    async def create(self, factory: Callable[[], Any]) -> None:
        def keep(made: Any) -> None:  # on the thread, so that one made after a timeout is closed
            self.object = made

        await self.call(factory, Call(convert=keep), may_seed=True)

    async def call(self, method: Callable[..., Any], call: Call, may_seed: bool = False) -> Any:
        """Returns a method's result, or raises UserCodeError."""
        if may_seed and not inspect.iscoroutinefunction(method):
            method = partial(_one_at_a_time, method)
        self._is_in_call = True
        result = await self._calls.run_here(method, call, self._thread)
        self._is_in_call = False
        return result

    async def close(self) -> None:
        """Calls the object's `close`, if it has one. An error of that is only reported."""
        thread: WorkThread | None = self._thread
        if self._is_in_call:
            idle, _ = await asyncio.wait([self._thread.run(int)], timeout=_BUSY_S)
            if not idle:
                thread = None
                if self.object is None:
                    self._thread.submit(self._close_when_made)
                    self._thread.close()
                    return
        try:
            if close := getattr(self.object, "close", None):
                await self._calls.run_here(close, Call(), thread)
        except UserCodeError as error:
            report("the environment's close", error)
        finally:
            self._thread.close()

    def _close_when_made(self) -> None:
        with suppress(AttributeError):
            if inspect.iscoroutine(result := self.object.close()):
                asyncio.run(result)


def _one_at_a_time(function: Callable[..., Any], /, **keywords: Any) -> Any:
    """Calls a function that may seed the global `random`, as GEM's games do, with no other such.

    It waits only briefly for its turn, so that slow ones, which start containers, still overlap.
    """
    has_turn = _seeding.acquire(timeout=_SEEDING_WAIT_S)
    try:
        return function(**keywords)
    finally:
        if has_turn:
            _seeding.release()

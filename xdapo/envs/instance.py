"""Makes one instance of a user's environment, calls its methods, and sees that it is closed."""

import asyncio
import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from xdapo.envs.global_random import GlobalRandom
from xdapo.user_code.calls import UserCalls
from xdapo.user_code.errors import UserCodeError, report
from xdapo.user_code.worker import Call
from xdapo.utils.threads import WorkThread

_BUSY_S = 2.0  # how long `close` waits for a call that was given up on


class Instance:
    """Holds a user's object. Its sync methods all run on one thread, as SQLite needs."""

    def __init__(self, calls: UserCalls, global_random: GlobalRandom) -> None:
        self.object: Any = None
        self._calls = calls
        self._random = global_random
        self._random_states: list[Any] = []
        self._thread = WorkThread("xdapo-environment")
        self._is_in_call = False  # it stays set if the call times out or is cancelled

    async def create(self, factory: Callable[[], Any]) -> None:
        def keep(made: Any) -> None:  # on the thread, so that one made after a timeout is closed
            self.object = made

        async with self._random.turn(self._random_states):
            try:
                await self._call(factory, Call(convert=keep))
            finally:
                self._random.learn_from(self.object)

    async def call(self, method: Callable[..., Any], call: Call) -> Any:
        """Returns a method's result, or raises UserCodeError."""
        async with self._random.turn(self._random_states):
            return await self._call(method, call)

    async def _call(self, function: Callable[..., Any], call: Call) -> Any:
        self._is_in_call = True
        result = await self._calls.run_here(function, call, self._thread)
        self._is_in_call = False
        return result

    async def close(self) -> None:
        """Calls the object's `close`, if it has one. An error of that is only reported."""
        thread: WorkThread | None = self._thread
        if self._is_in_call:
            behind_the_call = self._thread.run(lambda: None)
            idle, _ = await asyncio.wait([behind_the_call], timeout=_BUSY_S)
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

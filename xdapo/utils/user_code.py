"""Calls a user's function, sync or async, with a deadline and the columns that it asks for."""

import asyncio
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from xdapo.errors import InputError
from xdapo.types import Problem
from xdapo.utils.threads import in_own_thread


class UserCalls:
    def __init__(self, section: str, workers: int, timeout_s: float, is_set: bool = True) -> None:
        """`is_set`: whether the deadline is a field of that section."""
        self._section = section
        self._turns = asyncio.Semaphore(workers)
        self._timeout_s = timeout_s
        self._limit = f"{timeout_s:g} s" + f" ({section}.timeout_s)" * is_set

    async def run(
        self, function: Callable[..., Any], args: tuple[Any, ...], keywords: Mapping[str, Any]
    ) -> Any:
        call = partial(function, *args, **keywords)
        async with self._turns:
            try:
                async with asyncio.timeout(self._timeout_s) as deadline:
                    is_async = inspect.iscoroutinefunction(function)
                    result = call() if is_async else await in_own_thread(call)
                    return await result if inspect.isawaitable(result) else result
            except (SystemExit, asyncio.CancelledError) as error:
                task = asyncio.current_task()
                if task and task.cancelling():
                    raise
                # The function's own: let through, it would end the task with no word.
                raise RuntimeError(f"the {self._section} raised {error!r}") from None
            except TimeoutError:
                if not deadline.expired():
                    raise
                raise TimeoutError(f"no result in {self._limit}") from None


class ColumnBinder:
    """For a function of two arguments, and then any of a problem's columns by name."""

    def __init__(self, function: Callable[..., Any], name: str, form: str) -> None:
        self._signature = inspect.signature(function)
        parameters = list(self._signature.parameters.values())
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._positional = {parameter.name for parameter in parameters[:2]}
        self._misfit = f"{name} cannot be called as {form}"

    def check(self, problem: Problem) -> None:
        try:
            self._signature.bind(None, None, **self.columns(problem))
        except TypeError as error:
            raise InputError(
                f"{self._misfit}: {error}. "
                f"The data's other columns are: {', '.join(problem.columns) or 'none'}"
            ) from None

    def columns(self, problem: Problem) -> dict[str, Any]:
        return {
            name: value
            for name, value in problem.columns.items()
            if (self._takes_all or name in self._signature.parameters)
            and name not in self._positional
        }

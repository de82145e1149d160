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
    """Runs calls to a user's functions, at most `workers` at once and each with a deadline."""

    def __init__(
        self, section: str, workers: int, timeout_s: float, has_timeout_field: bool = True
    ) -> None:
        """`section` is the config section that error messages name.

        `has_timeout_field` says whether they can point to a `timeout_s` field of it.
        """
        self._section = section
        self._slots = asyncio.Semaphore(workers)
        self._timeout_s = timeout_s
        self._limit = f"{timeout_s:g} s"
        if has_timeout_field:
            self._limit += f" ({section}.timeout_s)"

    async def run(
        self, function: Callable[..., Any], args: tuple[Any, ...], keywords: Mapping[str, Any]
    ) -> Any:
        """Returns the function's result. A sync function runs on a thread of its own."""
        call = partial(function, *args, **keywords)
        async with self._slots:
            try:
                async with asyncio.timeout(self._timeout_s) as deadline:
                    if inspect.iscoroutinefunction(function):
                        result = call()
                    else:
                        result = await in_own_thread(call)
                    return await result if inspect.isawaitable(result) else result
            except (SystemExit, asyncio.CancelledError) as error:
                task = asyncio.current_task()
                if task and task.cancelling():
                    raise
                # The function raised it. If it were let through, the task would end silently.
                raise RuntimeError(f"the {self._section} raised {error!r}") from None
            except TimeoutError:
                if not deadline.expired():
                    raise
                raise TimeoutError(f"no result in {self._limit}") from None


class ColumnBinder:
    """Chooses the columns to pass by name to a function that takes two other arguments first."""

    def __init__(self, function: Callable[..., Any], name: str, form: str) -> None:
        """`name` and `form` describe the function and its expected call, for error messages."""
        self._signature = inspect.signature(function)
        parameters = list(self._signature.parameters.values())
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._positional = {parameter.name for parameter in parameters[:2]}
        self._complaint = f"{name} cannot be called as {form}"

    def check(self, problem: Problem) -> None:
        """Raises an InputError if the function cannot be called with this problem's columns."""
        try:
            self._signature.bind(None, None, **self.columns(problem))
        except TypeError as error:
            raise InputError(
                f"{self._complaint}: {error}. "
                f"The data's other columns are: {', '.join(problem.columns) or 'none'}"
            ) from None

    def columns(self, problem: Problem) -> dict[str, Any]:
        """Returns the problem's columns that the function names, or all if it takes `**kwargs`."""
        return {
            name: value
            for name, value in problem.columns.items()
            if (self._takes_all or name in self._signature.parameters)
            and name not in self._positional
        }

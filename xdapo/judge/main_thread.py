"""Finds reward functions that call math-verify, whose `signal.alarm` needs a main thread.

Such functions usually catch every exception, so in a thread they would score 0 in silence.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType
from typing import Any


def uses_math_verify(function: Callable[..., Any]) -> bool:
    """Returns whether a sync function calls it with its timeouts on, itself or through helpers."""
    if inspect.iscoroutinefunction(function):
        return False
    waiting: list[Any] = [function.func if isinstance(function, partial) else function]
    seen = set()
    while waiting:
        each = inspect.unwrap(waiting.pop())
        each = each if inspect.isroutine(each) else type(each).__call__
        if not (code := getattr(each, "__code__", None)) or code in seen:
            continue
        seen.add(code)
        names = set(_names(code))
        used = [each.__globals__[name] for name in names if name in each.__globals__]
        helpers = list(filter(inspect.isfunction, used))
        modules = {helper.__module__.partition(".")[0] for helper in helpers}
        if "math_verify" in names | modules:
            return "parsing_timeout" not in names
        waiting += [helper for helper in helpers if helper.__module__ == each.__module__]
    return False


def _names(code: CodeType) -> Iterator[str]:
    """Yields the globals, imports and keywords that a function and those within it name."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
        elif isinstance(constant, tuple):
            yield from (item for item in constant if isinstance(item, str))

"""Chooses the values to pass to a user's function, by the names of its parameters."""

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from xdapo.errors import InputError

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class Binder:
    """Knows which names a function takes, after the arguments that it gets by position."""

    def __init__(
        self, function: Callable[..., Any], name: str, form: str, positional: int = 2
    ) -> None:
        """`name` and `form` describe the function and its expected call, for error messages."""
        self._complaint = f"{name} cannot be called as {form}"
        try:
            self._signature = _signature(function)
        except ValueError as error:
            raise InputError(f"{self._complaint}: {error}") from None
        parameters = list(self._signature.parameters.values())
        self._count = positional
        self._positional = {p.name for p in parameters[:positional] if p.kind not in _VARIADIC}
        self._named = {p.name for p in parameters if p.kind not in _VARIADIC} - self._positional
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self._bound = function.keywords if isinstance(function, partial) else {}
        self.returns_number = self._signature.return_annotation in (float, int, "float", "int")

    def asks_for(self, name: str) -> bool:
        """Returns whether the function has a parameter of this name, and no value of its own."""
        return name in self._named and not self.has_own_value(name)

    def has_own_value(self, name: str) -> bool:
        """Returns whether the parameter is bound, or has a default that is no mere placeholder."""
        default = self._defaults.get(name)
        is_empty = isinstance(default, str | int | list | tuple) and not default
        is_placeholder = default is None or is_empty or (name, str(default)) == ("finish", "stop")
        return name in self._bound or (name in self._named and not is_placeholder)

    def select(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the values that the function names, or all if it takes `**kwargs`."""
        return {
            name: value
            for name, value in values.items()
            if name in self._named or (self._takes_all and name not in self._positional)
        }

    def check(self, columns: Mapping[str, Any], extras: Collection[str] = ()) -> None:
        """Raises an InputError if the function needs more than these columns and other names."""
        try:
            values = self.select({**dict.fromkeys(extras), **columns})
            self._signature.bind(*[None] * self._count, **values)
        except TypeError as error:
            raise InputError(
                f"{self._complaint}: {error}. "
                f"The data's other columns are: {', '.join(columns) or 'none'}"
            ) from None


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    """Returns the signature, which is a decorator's own unless that passes all arguments on."""
    if inspect.isfunction(function):
        own = inspect.signature(function, follow_wrapped=False)
        if not any(parameter.kind in _VARIADIC for parameter in own.parameters.values()):
            return own
    elif type(function).__call__.__qualname__.startswith("Module."):  # torch's takes anything
        return inspect.signature(function.forward)  # type: ignore[attr-defined]
    return inspect.signature(function)

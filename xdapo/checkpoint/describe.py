"""A config's values as JSON that is the same in every process, the user's code included."""

import ast
import hashlib
import inspect
import json
import re
from contextlib import suppress
from functools import partial
from textwrap import dedent
from typing import Any


def as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=_describe))


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).hexdigest()


def _describe(value: Any) -> Any:
    if isinstance(value, partial):
        return {"function": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if not callable(value):
        return re.sub(r" at 0x\w+", "", repr(value))
    code = value if hasattr(value, "__qualname__") else type(value)
    name = f"{getattr(code, '__module__', None)}.{code.__qualname__}"
    return f"{name} (code {digest(repr(_behaviour(value, seen=[])))[:8]})"


def _behaviour(value: Any, seen: list[Any]) -> list[Any]:
    """Its source, the plain values that it reads, and the same of its module's other functions."""
    seen.append(value := inspect.unwrap(value))
    owner = getattr(value, "__self__", value)
    if not inspect.isfunction(owner):
        named = dict(getattr(owner, "__dict__", {}))
        source = _source(owner if isinstance(owner, type) else type(owner))
    else:
        named, source = dict(enumerate(owner.__defaults__ or ())), _source(owner)
        with suppress(ValueError):  # an enclosing function's variable that has no value yet
            named |= inspect.getclosurevars(owner).nonlocals
        # By the words of its source, since bytecode differs between versions of Python.
        words = re.findall(r"\w+", source)
        named |= {word: owner.__globals__[word] for word in words if word in owner.__globals__}
    found: list[Any] = [source]
    for name, item in named.items():
        if _is_plain(item):
            found.append((name, as_json(item)))
        elif inspect.isfunction(item) and item.__module__ == value.__module__ and item not in seen:
            found.append(_behaviour(item, seen))
    return found


def _is_plain(value: Any) -> bool:
    """Lists and dicts are left out: they are as often a cache or a log as a setting."""
    if isinstance(value, tuple | frozenset):
        return all(map(_is_plain, value))
    return isinstance(value, str | int | float | re.Pattern)


def _source(code: Any) -> str:
    """Without comments or layout."""
    try:
        source = dedent(inspect.getsource(code))
    except (OSError, TypeError):
        return ""
    with suppress(SyntaxError):  # a lambda's lines need not stand alone
        nodes: list[ast.AST] = [ast.parse(source)]
        if code.__name__ == "<lambda>":
            nodes = [node for node in ast.walk(nodes[0]) if isinstance(node, ast.Lambda)]
        return "\n".join(map(ast.unparse, nodes))
    return source

"""Turns a config's values, the user's functions included, into JSON that a resume can compare.

A function becomes `name (code DIGEST)`. That is the same in every process, and whether the function
is defined in a config file, a script, a notebook or an imported module.
"""

import ast
import hashlib
import inspect
import json
import re
import symtable
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from textwrap import dedent
from typing import Any

_LOCATION_NAMES = {"__name__", "__module__", "__file__", "__firstlineno__"}


def as_json(value: Any) -> Any:
    """Returns the value as JSON data, with a description of each object that JSON cannot hold."""
    return json.loads(json.dumps(value, default=_describe))


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).hexdigest()


def legacy_descriptions(value: Any) -> dict[str, str]:
    """Returns today's description of each object in the value, by a regex for its older form.

    Older runs stored an object's module with its name. Their digest of a function also took in each
    global whose name was merely a word of its source, such as an argument's name.
    """
    found = {}

    def describe(item: Any) -> Any:
        text = _describe(item)
        if not isinstance(text, str):
            return text
        if callable(item):
            legacy_text = _describe_callable(item, legacy=True)
            found[rf".+\.({re.escape(text)}|{re.escape(legacy_text)})"] = text
        elif text.startswith("<"):
            found[rf"<.+\.{re.escape(text[1:])}"] = text
        return text

    json.dumps(value, default=describe)
    return found


def _describe(value: Any) -> Any:
    if isinstance(value, partial):
        return {"function": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if callable(value):
        return _describe_callable(value, legacy=False)
    # The default repr holds the address and the module, and neither is a setting.
    text = re.sub(r" at 0x\w+", "", repr(value))
    return re.sub(rf"^<{re.escape(type(value).__module__)}\.", "<", text)


def _describe_callable(value: Callable[..., Any], legacy: bool) -> str:
    name = getattr(value, "__qualname__", type(value).__qualname__)
    return f"{name} (code {digest(repr(_behaviour(value, seen=[], legacy=legacy)))[:8]})"


def _behaviour(value: Callable[..., Any], seen: list[Any], legacy: bool) -> list[Any]:
    """Returns a callable's source, the constants that it reads, and the same for its helpers.

    Its helpers are the functions and classes of its own module that it names. `seen` holds those
    already done.
    """
    decorators = [] if legacy else _decorators(value)
    value = inspect.unwrap(value)
    seen.append(value)
    owner = getattr(value, "__self__", value)  # of a method, the object
    if inspect.isfunction(owner):
        source = _source(owner) if legacy else _lambda_source(owner) or _source(owner)
        variables = _variables_read(owner, source, legacy)
    else:
        source = _source(owner if isinstance(owner, type) else type(owner))
        variables = dict(getattr(owner, "__dict__", {}))
    found: list[Any] = [source, *decorators]
    no_settings = set() if legacy else _LOCATION_NAMES | _names_assigned(source)
    for name, item in variables.items():
        if name in no_settings:
            continue
        if _is_constant(item):
            found.append((name, as_json(item)))
        elif (
            inspect.isfunction(item)
            and item.__module__ == value.__module__
            and inspect.unwrap(item) not in seen
        ):
            found.append(_behaviour(item, seen, legacy))
    if not legacy:
        kind = owner if isinstance(owner, type) else type(owner)
        for item in (*variables.values(), *kind.__bases__):
            if isinstance(item, type) and item.__module__ == value.__module__:
                found += _class_behaviour(item, seen)
    return found


def _class_behaviour(kind: type, seen: list[Any]) -> list[Any]:
    """Returns the source and the methods' behaviour of a class, and of its bases in its module."""
    found: list[Any] = []
    for base in kind.__mro__:
        if base.__module__ == kind.__module__ and base not in seen:
            seen.append(base)
            methods = [item for item in vars(base).values() if inspect.isfunction(item)]
            written = [method for method in methods if _source(method)]  # not a dataclass's own
            found += [_source(base), *(_behaviour(m, seen, legacy=False) for m in written)]
    return found


def _decorators(value: Any) -> list[Any]:
    """Returns the source and constants of each wrapper that shares the wrapped function's file."""
    file = getattr(getattr(inspect.unwrap(value), "__code__", None), "co_filename", None)
    found = []
    while hasattr(value, "__wrapped__"):
        if inspect.isfunction(value) and value.__code__.co_filename == file:
            source = _source(value.__code__)
            variables = _variables_read(value, source, legacy=False).items()
            changing = _names_assigned(source) | _LOCATION_NAMES
            constants = [
                as_json(v) for name, v in variables if _is_constant(v) and name not in changing
            ]
            found.append((source, constants))
        value = value.__wrapped__
    return found


def _variables_read(function: Any, source: str, legacy: bool) -> dict[int | str, Any]:
    """Returns a function's defaults by position, and its closure and globals by name."""
    variables: dict[int | str, Any] = dict(enumerate(function.__defaults__ or ()))
    with suppress(ValueError):  # an enclosing function's variable that has no value yet
        variables.update(inspect.getclosurevars(function).nonlocals.items())
    # Names come from the source, since bytecode differs between versions of Python.
    names = re.findall(r"\w+", source)
    if not legacy:
        # A notebook has many globals, `_` among them, whose names a function uses for its locals.
        with suppress(SyntaxError):  # the source need not stand alone; then every word counts
            global_names = set(_global_names(symtable.symtable(source, "<function>", "exec")))
            names = [name for name in names if name in global_names]
        names = [name for name in names if name not in function.__code__.co_freevars]
    for name in names:
        if name in function.__globals__:
            variables[name] = function.__globals__[name]
    return variables


def _names_assigned(source: str) -> set[str]:
    """Returns the outer variables and the attributes that the code changes, such as counters."""
    names: set[str] = set()
    with suppress(SyntaxError):
        for function in ast.walk(ast.parse(source)):
            is_function = isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef)
            if not is_function or getattr(function, "name", "").endswith("init__"):
                continue
            for node in ast.walk(function):
                if isinstance(node, ast.Global | ast.Nonlocal):
                    names.update(node.names)
                elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                    names.add(node.attr)
    return names


def _global_names(scope: symtable.SymbolTable) -> Iterator[str]:
    """Yields the globals that a scope and the scopes within it read."""
    for symbol in scope.get_symbols():
        if symbol.is_global() and symbol.is_referenced():
            yield symbol.get_name()
    for inner in scope.get_children():
        yield from _global_names(inner)


def _is_constant(value: Any) -> bool:
    """Returns whether the value is a number, a string, a regex, or a tuple or frozenset of those.

    Lists and dicts are left out: they are as often a cache or a log as a setting.
    """
    if isinstance(value, tuple | frozenset):
        return all(map(_is_constant, value))
    return isinstance(value, str | int | float | re.Pattern)


def _source(code: Any) -> str:
    """Returns a function's or class's source without comments or layout, or "" if it has none."""
    try:
        source = dedent(_class_source(code) if isinstance(code, type) else inspect.getsource(code))
    except (OSError, TypeError):
        return ""
    with suppress(SyntaxError):  # a lambda's lines need not stand alone
        nodes: list[ast.AST] = [ast.parse(source)]
        if getattr(code, "__name__", "") == "<lambda>":
            nodes = [node for node in ast.walk(nodes[0]) if isinstance(node, ast.Lambda)]
        return "\n".join(map(ast.unparse, nodes))
    return source


def _lambda_source(function: Any) -> str | None:
    """Returns a lambda's own source, without the rest of its statement, or None for any other."""
    code = function.__code__
    if code.co_name != "<lambda>":
        return None
    ends = [(line, end) for _, line, _, end in code.co_positions() if line and end]
    with suppress(OSError, SyntaxError, ValueError):
        tree = ast.parse("".join(inspect.findsource(function)[0]))
        for node in ast.walk(tree):  # of the lambdas on its line, the one that holds its code
            if isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno:
                start = node.body.lineno, node.body.col_offset
                if start < max(ends) <= (node.end_lineno or 0, node.end_col_offset or 0):
                    return ast.unparse(node)
    return None


def _class_source(cls: type) -> str:
    """Returns a class's source, from the file or the notebook cell that holds its methods.

    `inspect.getsource` looks in the file of the class's module, which a notebook does not have.
    """
    for method in filter(inspect.isfunction, vars(cls).values()):
        with suppress(OSError, SyntaxError):  # a generated method has no source
            lines, index = inspect.findsource(inspect.unwrap(method))
            for node in ast.walk(ast.parse("".join(lines))):
                if isinstance(node, ast.ClassDef) and node.name == cls.__name__:
                    start = min([node.lineno, *(item.lineno for item in node.decorator_list)]) - 1
                    if start <= index < (node.end_lineno or 0):
                        return "".join(lines[start : node.end_lineno])
    return inspect.getsource(cls)

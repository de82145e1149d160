"""Looks a column up by name, and parses the lists and objects that a table holds as text."""

import ast
import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from xdapo.data.rows import Row, RowError, WrittenFloat, check_nesting

_OBJECT_AS_TEXT = re.compile(r"""\{\s*['"]""")
_LONGEST_LITERAL = 1_000_000  # characters; Python's parser takes far more memory than its input


@lru_cache(maxsize=256)
def normalize_name(name: str) -> str:
    """Returns a column's name in lower case, with underscores for spaces."""
    return "_".join(name.lower().split())


def find_column(
    row: Row, wanted: tuple[str, ...], must_agree: bool = False
) -> tuple[str | None, Any]:
    """Returns the name and value of the first `wanted` column that has a value.

    `a.b` can also be b within a. With `must_agree`, two spellings of that name must hold one value.
    """
    names = {normalize_name(name): name for name, value in row.items() if value is not None}
    for name in wanted:
        if found := names.get(name):
            if must_agree and len(names) < len(row):
                for other, value in row.items():
                    if normalize_name(other) == name and value is not None and value != row[found]:
                        raise RowError(f"the columns {other!r} and {found!r} disagree")
            return found, row[found]
        outer, dot, rest = name.partition(".")
        if dot and outer in names and isinstance(inner := parse_json_text(row[names[outer]]), dict):
            found, value = find_column(inner, (rest,), must_agree)
            if found:
                return f"{names[outer]}.{found}", value
    return None, None


def filled_columns(row: Row) -> list[str]:
    """Returns the names of the columns that are not empty."""
    return [name for name, value in row.items() if value not in (None, "", [], {}, "[]")]


def leaves(value: Any) -> Iterator[str]:
    """Yields the text of each value within lists and dicts, but for the roles of messages."""
    if isinstance(value, dict | list):
        for item in [value[k] for k in value if k != "role"] if isinstance(value, dict) else value:
            yield from leaves(item)
    elif value is not None:
        yield str(value)


def parse_json_text(value: Any, start: re.Pattern[str] = _OBJECT_AS_TEXT) -> Any:
    """Parses a list or an object saved as JSON or as pandas prints it. Other values stay."""
    if not isinstance(value, str) or not start.match(value):
        return value
    try:
        try:
            parsed = json.loads(value, parse_float=WrittenFloat)
        except ValueError:
            # NumPy separates items by line breaks, which cannot be within a printed string.
            parsed = ast.literal_eval(value[:_LONGEST_LITERAL].replace("}\n {", "}, {"))
    except (ValueError, ArithmeticError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise RowError(f"a value looks like JSON, but is not: {value!r:.80}") from None
    check_nesting(parsed)
    return parsed

"""Defines what the readers of all formats share: a row, its limits, and a bad row's error."""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any, TypeVar

_Part = TypeVar("_Part")
Row = dict[str, Any]
# Numbered from 1. Repeats may come as one list, of the numbers of the rows that they repeat.
Rows = Iterator[tuple[int, Row | list[int]]]

MAX_ROW_SIZE = 16_000_000  # characters of text, or bytes of Arrow data
MAX_NESTING = 32
MAX_UNPACKED_RATIO = 200  # text packs about 5 to 1, and 80 to 1 where each row comes 100 times
TOO_LARGE = f"larger than the limit of {MAX_ROW_SIZE // 10**6} MB for a row"
TOO_DEEP = f"nested deeper than the limit of {MAX_NESTING} levels"


class RowError(Exception):
    """A row cannot be read. The message is the cause; callers add the row's number and the file."""

    def __init__(self, cause: str, row: int | None = None) -> None:
        super().__init__(cause)
        self.row = row


class NoHeaderError(RowError):
    """A table has no line that names its columns."""


class TableRow(Row):
    """A row of a table, whose cells a spreadsheet may have changed."""

    def __init__(self, cells: Row, separator: str) -> None:
        super().__init__(cells)
        self.separator = separator


class WrittenFloat(float):
    """A JSON number that remembers its digits, so that a gold never passes through rounding."""

    exact: Decimal

    def __new__(cls, text: str) -> "WrittenFloat":
        number = super().__new__(cls, text)
        number.exact = Decimal(text)
        return number


def check_nesting(value: Any, row: int | None = None) -> None:
    """Refuses a value whose lists and dicts are nested deeper than the limit."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = [v for c in containers for v in (c.values() if isinstance(c, dict) else c)]
    raise RowError(TOO_DEEP, row)


def check_unpacked_size(size: int, packed: int) -> None:
    """Refuses a decompression bomb. The first 8 MB may unpack at any ratio."""
    if size > max(8_000_000, MAX_UNPACKED_RATIO * packed):
        limit = f"{MAX_UNPACKED_RATIO} times its size, which is the limit"
        raise RowError(f"it unpacks to over {limit}; if that is meant, save it uncompressed")


def choose_part(parts: dict[str, _Part], key: str | None, kind: str) -> _Part:
    """Returns the list or sheet that a `split` setting names, or else a file's only one."""
    names = list(parts)
    if key is None and len(names) > 1:
        raise RowError(
            f"it holds several {kind} of problems, such as {names[0]} and {names[1]}: "
            f"choose one, as with split={names[0]}"
        )
    if key and key not in parts:
        raise RowError(f"it has no split {key}, only {', '.join(names) or 'one with no name'}")
    return parts[key or names[0]]


def refuse_split(key: str | None) -> None:
    """Refuses a `split` setting for a file that holds only one list of rows."""
    if key:
        raise RowError(f"split={key} has no effect: this file has no splits")

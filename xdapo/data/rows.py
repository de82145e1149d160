"""Defines what the readers of all formats share: a row, its limits, and a bad row's error."""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any

Row = dict[str, Any]
# Numbered from 1. None stands for a row whose question and answer repeat an earlier row's.
Rows = Iterator[tuple[int, Row | None]]

MAX_ROW_SIZE = 16_000_000  # characters of text, or bytes of parquet
MAX_NESTING = 32
TOO_LARGE = f"larger than the limit of {MAX_ROW_SIZE // 10**6} MB for a row"
TOO_DEEP = f"nested deeper than the limit of {MAX_NESTING} levels"


class RowError(Exception):
    """A row cannot be read. The message is the cause; callers add the row's number and the file."""

    def __init__(self, cause: str, row: int | None = None) -> None:
        super().__init__(cause)
        self.row = row


class WrittenFloat(float):
    """A JSON number that remembers its digits, so that a gold never passes through rounding."""

    exact: Decimal

    def __new__(cls, text: str) -> "WrittenFloat":
        number = super().__new__(cls, text)
        number.exact = Decimal(text)
        return number


def check_nesting(value: Any) -> None:
    """Refuses a value whose lists and dicts are nested deeper than the limit."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = [v for c in containers for v in (c.values() if isinstance(c, dict) else c)]
    raise RowError(TOO_DEEP)


def refuse_split(key: str | None) -> None:
    """Refuses a `split` setting for a file that holds only one list of rows."""
    if key:
        raise RowError(f"split={key} has no effect: this file has no splits")


def explain_decode_error(error: UnicodeError) -> tuple[str, int]:
    """Returns the cause, and how many lines of the undecodable chunk come before the bad byte."""
    advice = "save the file as UTF-8, or name its encoding, such as encoding=cp1252"
    if not isinstance(error, UnicodeDecodeError):
        return f"{error}; {advice}", 0
    byte, before = error.object[error.start], error.object[: error.start]
    cause = f"byte {byte:#04x} is not {error.encoding.upper()} text; {advice}"
    return cause, before.count(b"\n")

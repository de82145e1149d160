"""Reads rows from JSONL, a JSON array, an object around one, or what pandas' `to_json` writes."""

import json
import re
from collections.abc import Iterator
from decimal import InvalidOperation
from itertools import count
from typing import Any

from xdapo.data.rows import (
    MAX_NESTING,
    MAX_ROW_SIZE,
    TOO_DEEP,
    TOO_LARGE,
    Row,
    RowError,
    Rows,
    WrittenFloat,
    check_nesting,
    choose_part,
    refuse_split,
)
from xdapo.data.shapes import RowParser

_AHEAD = MAX_ROW_SIZE + 64  # a word that the window's end cuts then begins beyond the limit
_SPACE = re.compile(r"[\s\ufeff]*")  # joined files have a byte-order mark before each part


def json_rows(lines: Iterator[str], parser: RowParser, key: str | None, is_lines: bool) -> Rows:
    """Yields the rows, numbered by line in JSONL and by place in an array. `key` picks a list."""
    reader = _Reader(lines)
    # Where rows need no question, only the file's name tells a lone row from a list's wrapper.
    if reader.peek() == "{" and (parser.needs_question_column or not is_lines):
        line = reader.line
        first, is_large = reader.whole_object(parser, line)
        if not reader.peek() and (lists := _lists_of_rows(first, parser)):
            for number, row in enumerate(choose_part(lists, key, "lists"), start=1):
                yield number, _as_row(row, number)
            return
        if is_large:
            raise RowError(TOO_LARGE, line)
        refuse_split(key)
        yield line, first
    refuse_split(key)
    while opening := reader.peek():
        for number in reader.items("]") if opening == "[" else [reader.line]:
            yield number, _as_row(reader.value(number), number)


def _as_row(value: Any, number: int) -> Row:
    if not isinstance(value, dict):
        raise RowError("not a JSON object, as each row must be", number)
    return value


def _lists_of_rows(whole: Row, parser: RowParser, name: str = "") -> dict[str, list[Any]]:
    """Returns the lists of rows that an object holds, by name. It holds none if it is a row."""
    if parser.is_row(whole):
        return {}
    if any(map(parser.may_be_row, rows := _frame_rows(whole))):
        return {name: rows}
    lists: dict[str, list[Any]] = {}
    for inner, member in whole.items():
        if isinstance(member, dict) and inner != "schema":  # pandas' lists the columns
            lists |= _lists_of_rows(member, parser, inner)
        elif isinstance(member, list) and any(map(parser.may_be_row, member)):
            lists[f"another {inner}" if inner in lists else inner] = member
    return lists


def _frame_rows(whole: Row) -> list[Any]:
    """Returns the rows of a table in one of pandas' orients: split, index, columns or list."""
    members = list(whole.values())
    try:
        if whole.keys() - {"index"} == {"columns", "data"}:
            return [dict(zip(whole["columns"], cells, strict=True)) for cells in whole["data"]]
        if all(isinstance(member, list) for member in members) and len(members) > 1:
            return [dict(zip(whole, cells, strict=True)) for cells in zip(*members, strict=True)]
    except (TypeError, ValueError):  # the lengths differ, so it is no table
        return []
    if not all(isinstance(member, dict) for member in members):
        return []
    if all(map(str.isdigit, whole)):
        return members
    labels = dict.fromkeys(label for member in members for label in member)
    return [{name: column.get(label) for name, column in whole.items()} for label in labels]


class _Reader:
    """Parses JSON from a stream, through a window that always holds a row of the largest size."""

    def __init__(self, lines: Iterator[str]) -> None:
        self._lines, self._window, self._at, self.line = lines, "", 0, 1

    def peek(self) -> str:
        """Skips spaces, and returns the next character, or "" at the end."""
        while space := _SPACE.match(self._window, self._at):
            self._advance(space.end())
            if len(self._window) - self._at > _AHEAD or not (more := self._next_lines()):
                break
            self._window, self._at = self._window[self._at :] + "".join(more), 0
        return self._window[self._at : self._at + 1]

    def take(self, *choices: str) -> str:
        """Consumes and returns the next character, which must be one of `choices`."""
        if (found := self.peek()) not in choices:
            wanted, found = " or ".join(choices), found or "the end of the file"
            raise RowError(f"not valid JSON (expected {wanted} at line {self.line}, found {found})")
        self._at += 1
        return found

    def items(self, closing: str) -> Iterator[int]:
        """Enters an array or an object, and yields each item's number for the caller to read it."""
        self._at += 1
        if self.peek() == closing:
            self._at += 1
            return
        for number in count(1):
            yield number
            if self.take(",", closing) == closing:
                return

    def whole_object(self, parser: RowParser, row: int, depth: int = 0) -> tuple[Any, bool]:
        """Returns the next value, and whether it is too large for a row and was read in parts."""
        try:
            return self.value(row), False
        except RowError as error:
            if str(error) != TOO_LARGE or self.peek() not in "{[" or depth > MAX_NESTING:
                raise
        if self.peek() == "[":
            return [self.value(number) for number in self.items("]")], True
        members: Row = {}
        for _ in self.items("}"):
            name = str(self.value(row))
            self.take(":")
            members[name] = self.whole_object(parser, row, depth + 1)[0]
            if not depth and parser.is_row({name: members[name]}):
                raise RowError(TOO_LARGE, row)
        return members, True

    def value(self, row: int) -> Any:
        """Consumes and returns the next value. `row` is the number for its errors."""
        self.peek()
        try:
            # The end is first found without the hooks, which make a huge row ten times slower.
            if (end := _FAST.raw_decode(self._window, self._at)[1]) - self._at > MAX_ROW_SIZE:
                raise RowError(TOO_LARGE)
            value = _EXACT.raw_decode(self._window, self._at)[0]
        except json.JSONDecodeError as error:
            end = len(self._window) if error.msg.startswith("Unterminated") else error.pos
            is_cut = end - self._at > MAX_ROW_SIZE
            raise RowError(TOO_LARGE if is_cut else self._explain(error), row) from None
        except RowError as error:
            raise RowError(str(error), row) from None
        except RecursionError:
            raise RowError(TOO_DEEP, row) from None
        except (ValueError, InvalidOperation):
            raise RowError("a number is too long or too large to read", row) from None
        check_nesting(value, row)
        self._advance(end)
        return value

    def _explain(self, error: json.JSONDecodeError) -> str:
        line = self.line + self._window.count("\n", self._at, error.pos)
        found = self._window[error.pos : error.pos + 30].partition("\n")[0]
        if found.startswith(("}", "]")) and self._window[: error.pos].rstrip().endswith(","):
            return f"not valid JSON (a comma after the last item, before {found[0]} in line {line})"
        where = f"at {found!r} in line {line}" if found else f"at the end of line {line}"
        advice = ": double each backslash" if "escape" in error.msg else ""
        return f"not valid JSON ({error.msg.removesuffix(' at')} {where}){advice}"

    def _next_lines(self) -> list[str]:
        lines, size = [], 0
        while size < MAX_ROW_SIZE and (line := next(self._lines, None)) is not None:
            lines.append(line)
            size += len(line)
        return lines

    def _advance(self, end: int) -> None:
        self.line += self._window.count("\n", self._at, end)
        self._at = end


def _object_without_conflicts(pairs: list[tuple[str, Any]]) -> Row:
    members = dict(pairs)
    if len(members) < len(pairs) and (twice := [k for k, v in pairs if members[k] != v]):
        raise RowError(f"the key {twice[0]!r:.80} comes twice, with different values")
    return members


_FAST = json.JSONDecoder()
_EXACT = json.JSONDecoder(parse_float=WrittenFloat, object_pairs_hook=_object_without_conflicts)

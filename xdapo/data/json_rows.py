"""Reads rows from JSONL, a JSON array, or an object around one, a piece at a time."""

import json
import re
from collections.abc import Iterator
from decimal import InvalidOperation
from typing import Any, TextIO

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
    explain_decode_error,
    refuse_split,
)
from xdapo.data.shapes import RowParser

_PIECE = 1 << 16  # characters
_LONGEST_TOKEN = 64  # a number or an escape that a piece's end cuts begins within this many
_MOST_MEMBERS = 10_000  # of an object around the rows
_SPACE = re.compile(r"[\s\ufeff]*")  # joined files have a byte-order mark before each part


def json_rows(text: TextIO, parser: RowParser, key: str | None) -> Rows:
    """Yields the rows, numbered by line in JSONL and by place in an array. `key` picks a list."""
    reader = _Reader(text)
    if reader.peek() == "{" and _is_wrapper(reader, parser):
        yield from _unwrap(reader, parser, key)
    else:
        refuse_split(key)
    while first := reader.peek():
        if first == "[":
            yield from _array(reader)
        else:
            yield _row(reader, reader.line)


def _row(reader: "_Reader", number: int) -> tuple[int, Row]:
    try:
        row = reader.value()
    except RowError as error:
        raise RowError(str(error), error.row or number) from None
    if not isinstance(row, dict):
        raise RowError("not a JSON object, as each row must be", number)
    return number, row


def _array(reader: "_Reader") -> Rows:
    for number in reader.items("]"):
        yield _row(reader, number)


def _is_wrapper(reader: "_Reader", parser: RowParser) -> bool:
    """Returns whether the next object holds the rows, rather than being the first of them."""
    try:
        value = reader.only_value()
    except RowError as error:
        return str(error) == TOO_LARGE
    return not _is_row(value, parser) and _holds_rows(value, parser)


def _holds_rows(value: Any, parser: RowParser) -> bool:
    if isinstance(value, dict):
        return any(_holds_rows(member, parser) for member in value.values())
    return isinstance(value, list) and bool(value) and _is_row(value[0], parser)


def _is_row(value: Any, parser: RowParser) -> bool:
    return isinstance(value, dict) and parser.question_in(value) is not None


def _unwrap(reader: "_Reader", parser: RowParser, key: str | None) -> Rows:
    """Yields the rows of the list named `key` in the next object, or of its only list of rows."""
    line, names, taken = reader.line, [], None
    try:
        for name in _lists_of_rows(reader, parser, depth=1):
            names.append(name)
            rows = _array(reader)
            if key not in (None, name):
                for _ in rows:
                    pass
            elif taken is None:
                taken = name
                yield from rows
            else:
                raise RowError(
                    f"it holds several lists of problems, such as {taken} and {name}: "
                    f"choose one, as with split={taken}",
                    0,
                )
    except RowError as error:
        raise RowError(str(error), line if error.row is None else error.row) from None
    if not names:
        raise RowError(TOO_LARGE, line)
    if taken is None:
        raise RowError(f"it has no split {key}, only {', '.join(names)}")
    if reader.peek():
        raise RowError(f"more follows the object that holds the problems, at line {reader.line}")


def _lists_of_rows(reader: "_Reader", parser: RowParser, depth: int) -> Iterator[str]:
    """Walks an object, and yields the name of each list of rows. The caller must read the list."""
    if depth > MAX_NESTING:
        raise RowError(TOO_DEEP)
    for count in reader.items("}"):
        if count > _MOST_MEMBERS:
            raise RowError(TOO_LARGE)
        name = str(reader.value())
        reader.take(":")
        first = reader.peek()
        if depth == 1 and _is_row({name: first}, parser):  # so it was one large row after all
            raise RowError(TOO_LARGE)
        if first == "{":
            yield from _lists_of_rows(reader, parser, depth + 1)
        elif first == "[" and _is_row(reader.first_item(), parser):
            yield name
        else:
            reader.value()


class _Reader:
    """Parses JSON from a stream, through a window that holds little more than the next value."""

    def __init__(self, text: TextIO) -> None:
        self._text = text
        self._window = ""
        self._at = 0
        self.line = 1

    def peek(self) -> str:
        """Skips spaces, and returns the next character, or "" at the end."""
        self._advance(self._after_space(0))
        return self._window[self._at : self._at + 1]

    def take(self, *choices: str) -> str:
        """Consumes and returns the next character, which must be one of `choices`."""
        if (found := self.peek()) not in choices:
            raise RowError(
                f"not valid JSON (expected {' or '.join(choices)} at line {self.line}, "
                f"found {found or 'the end of the file'})"
            )
        self._advance(1)
        return found

    def items(self, closing: str) -> Iterator[int]:
        """Enters an array or an object, and yields each item's number for the caller to read it."""
        self._advance(1)
        count, is_done = 0, self.peek() == closing
        if is_done:
            self._advance(1)
        while not is_done:
            count += 1
            yield count
            is_done = self.take(",", closing) == closing

    def first_item(self) -> Any:
        """Returns the next array's first item if that is an object, and consumes nothing."""
        offset = self._after_space(1)
        return self._decode(offset)[0] if self._window.startswith("{", self._at + offset) else None

    def only_value(self) -> Any:
        """Returns the next value if nothing follows it, and consumes nothing."""
        value, end = self._decode(0)
        rest = self._after_space(end)
        return value if self._at + rest == len(self._window) else None

    def value(self) -> Any:
        """Consumes and returns the next value."""
        self.peek()
        value, end = self._decode(0)
        self._advance(end)
        return value

    # Offsets count from `_at`, since reading more moves the window.

    def _after_space(self, offset: int) -> int:
        while True:
            space = _SPACE.match(self._window, self._at + offset)
            assert space
            offset = space.end() - self._at
            if space.end() + _LONGEST_TOKEN < len(self._window) or not self._read_more():
                return offset

    def _decode(self, offset: int) -> tuple[Any, int]:
        """Returns the value at `offset` and the offset of its end, reading more as needed."""
        # Past one piece, the end is first found without the hooks, which are ten times slower.
        is_large = len(self._window) - self._at > 2 * _PIECE
        decoder = _FAST if is_large else _EXACT
        while True:
            start = self._at + offset
            try:
                value, end = decoder.raw_decode(self._window, start)
                if end - start > MAX_ROW_SIZE:
                    raise RowError(TOO_LARGE)
                if decoder is _EXACT:
                    break
                decoder = _EXACT
            except json.JSONDecodeError as error:
                is_cut = error.pos + _LONGEST_TOKEN > len(self._window)
                if not ((is_cut or error.msg.startswith("Unterminated")) and self._read_more()):
                    raise RowError(self._explain(error)) from None
                decoder = _FAST
            except RecursionError:
                raise RowError(TOO_DEEP) from None
            except (ValueError, InvalidOperation):
                raise RowError("a number is too long or too large to read") from None
        if sum(self._window.count(bracket, start, end) for bracket in "[{") > MAX_NESTING:
            check_nesting(value)
        return value, end - self._at

    def _explain(self, error: json.JSONDecodeError) -> str:
        line = self.line + self._window.count("\n", self._at, error.pos)
        found = self._window[error.pos : error.pos + 30].partition("\n")[0]
        before = self._window[max(error.pos - _LONGEST_TOKEN, 0) : error.pos]
        if found.startswith(("}", "]")) and before.rstrip().endswith(","):
            return f"not valid JSON (a comma after the last item, before {found[0]} in line {line})"
        where = f"at {found!r} in line {line}" if found else f"at the end of line {line}"
        return f"not valid JSON ({error.msg.removesuffix(' at')} {where})"

    def _advance(self, count: int) -> None:
        self.line += self._window.count("\n", self._at, self._at + count)
        self._at += count

    def _read_more(self) -> bool:
        """Extends the window, and returns False at the end of the text.

        It reads many times what it holds, so that a long row is parsed only a few times.
        """
        held = len(self._window) - self._at
        if held > MAX_ROW_SIZE + _PIECE:
            raise RowError(TOO_LARGE)
        pieces, wanted = [], max(_PIECE, min(16 * held, MAX_ROW_SIZE + _PIECE + 1 - held))
        try:
            # By lines, so that the line of a byte that cannot be decoded is known.
            while wanted > 0 and (piece := self._text.readline(wanted)):
                pieces.append(piece)
                wanted -= len(piece)
        except UnicodeError as error:
            cause, lines_before = explain_decode_error(error)
            read = self._window[self._at :] + "".join(pieces)
            raise RowError(cause, self.line + read.count("\n") + lines_before) from None
        if pieces:
            self._window, self._at = "".join([self._window[self._at :], *pieces]), 0
        return bool(pieces)


def _object_without_conflicts(pairs: list[tuple[str, Any]]) -> Row:
    members = dict(pairs)
    if len(members) < len(pairs):
        for name, value in pairs:
            if members[name] != value:
                raise RowError(f"the key {name!r:.80} comes twice, with different values")
    return members


_FAST = json.JSONDecoder()
_EXACT = json.JSONDecoder(parse_float=WrittenFloat, object_pairs_hook=_object_without_conflicts)

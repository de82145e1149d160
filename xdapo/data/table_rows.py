"""Reads rows from CSV and TSV. Every cell stays text, so `025` is never 25."""

import csv
import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import TextIO

from xdapo.data.rows import MAX_ROW_SIZE, TOO_LARGE, Row, RowError, Rows, explain_decode_error
from xdapo.data.shapes import RowParser, normalize_name

HEADER_LINES = 30  # the header is among this many first lines
_LONGEST_HEADER = 100_000  # characters
_SEPARATORS = ",;\t|"
_DECIMAL_COMMA = re.compile(r"-?(?![1-9]\d{0,2},\d{3}\Z)\d+,\d+")
_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
_SPREADSHEET_DAMAGE = re.compile(
    rf"\d\d?-{_MONTH}|{_MONTH}-\d\d|-?\d[.,]\d+E\+\d\d|#(?:NAME\?|VALUE!|REF!|DIV/0!|N/A)"
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Header:
    """A table's header line, and the dialect that it shows."""

    line: int
    names: list[str]
    separator: str
    is_padded: bool  # as in `question, answer`: spaces around a cell are no part of it


def table_rows(text: TextIO, parser: RowParser, default_separator: str) -> Rows:
    """Yields a table's rows, each numbered by the line that it starts on.

    `default_separator` is for a header of one column, which shows none.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
    lines = _lines(text)
    top = []
    for line in islice(lines, HEADER_LINES):
        top.append(line)
        if len(line) > _LONGEST_HEADER:
            break
    if not "".join(top).strip():
        return
    header = _find_header(top, parser, default_separator + _SEPARATORS)
    answer = parser.answer_in(dict.fromkeys(header.names, ""))
    for number, cells in _records(chain(top[header.line :], lines), header):
        if not "".join(cells).strip() or _is_header_again(cells, header):
            continue
        try:
            row = _row(cells, header)
            if answer:
                _check_answer(row[answer].strip(), header.separator)
        except RowError as error:
            raise RowError(str(error), number) from None
        yield number, row


def _lines(text: TextIO) -> Iterator[str]:
    number = 1
    try:
        while line := text.readline(MAX_ROW_SIZE + 1):
            if len(line) > MAX_ROW_SIZE:
                raise RowError(TOO_LARGE, number)
            yield line.lstrip("\ufeff")  # joined files have a byte-order mark before each part
            number += 1
    except UnicodeError as error:
        cause, lines_before = explain_decode_error(error)
        raise RowError(cause, number + lines_before) from None


def _find_header(lines: list[str], parser: RowParser, separators: str) -> _Header:
    """Returns the first line that names a question and an answer; failing that, a question."""
    found = []
    for number, line in enumerate(lines, start=1):
        if len(line) > _LONGEST_HEADER:
            continue
        for separator in separators:
            [cells] = csv.reader([line], delimiter=separator, skipinitialspace=True)
            names = [normalize_name(cell) for cell in cells]
            while names and not names[-1]:
                names.pop()
            if parser.question_in(columns := dict.fromkeys(names, "")):
                header = _Header(number, names, separator, f"{separator} " in line)
                found.append((parser.answer_in(columns) is None, header))
    if not found:
        first = next(line.strip() for line in lines if line.strip())
        raise RowError(f"no header has {parser.wanted_question}; the first line is {first!r:.120}")
    lacks_answer, header = min(found, key=lambda candidate: candidate[0])
    if above := [line.strip() for line in lines[: header.line - 1] if line.strip(", ;\t|\n")]:
        # Under an unknown header, a cell of data such as "text" can pass for a column's name.
        if lacks_answer and len(header.names) > 1 and _is_as_wide(above[0], header):
            raise RowError(f"no header has {parser.wanted_question}; it has {above[0]!r:.120}")
        log.info("the header is on line %d; skipped above it: %.80r", header.line, above[0])
    if twice := [name for name in header.names if name and header.names.count(name) > 1]:
        raise RowError(f"two columns are named {twice[0]}", header.line)
    return header


def _is_as_wide(line: str, header: _Header) -> bool:
    [cells] = csv.reader([line], delimiter=header.separator)
    return sum(map(bool, cells)) >= len(header.names)


def _records(lines: Iterable[str], header: _Header) -> Iterator[tuple[int, list[str]]]:
    """Yields the line number and the cells of each record, which may span several lines."""
    number, size = header.line + 1, 0

    def size_limited_lines() -> Iterator[str]:
        nonlocal size
        for line in lines:
            size += len(line)
            if size > MAX_ROW_SIZE:
                raise RowError(f"{TOO_LARGE}, or a quote is never closed", number)
            yield line

    reader = csv.reader(
        size_limited_lines(),
        delimiter=header.separator,
        skipinitialspace=header.is_padded,
        strict=True,
    )
    try:
        for cells in reader:
            yield number, [cell.strip() for cell in cells] if header.is_padded else cells
            number, size = header.line + reader.line_num + 1, 0
    except csv.Error as error:
        raise RowError(
            f"a quote is misplaced or never closed ({str(error).replace(chr(9), 'tab')}); "
            'a cell that begins with " must be quoted, with its own quotes doubled',
            number,
        ) from None


def _is_header_again(cells: list[str], header: _Header) -> bool:
    """Returns whether these cells repeat the header, as they do in files that were joined."""
    pairs = zip(cells, header.names, strict=False)
    return all(len(cell) < _LONGEST_HEADER and normalize_name(cell) == name for cell, name in pairs)


def _row(cells: list[str], header: _Header) -> Row:
    width = len(header.names)
    if len(cells) < width or "".join(cells[width:]).strip():
        raise RowError(
            f"the header has {width} cells, but this has {len(cells)}, from {cells[0]!r:.40} on; "
            f"a cell that holds {header.separator!r} or a line break must be quoted"
        )
    return {name: cell for name, cell in zip(header.names, cells, strict=False) if name}


def _check_answer(answer: str, separator: str) -> None:
    """Refuses an answer that a spreadsheet seems to have changed, or made ambiguous."""
    if _SPREADSHEET_DAMAGE.fullmatch(answer):
        raise RowError(
            f"a spreadsheet seems to have turned the answer into {answer}: "
            "format that column as text, and enter it again"
        )
    # Semicolons are what a spreadsheet writes where the comma is the decimal mark.
    if separator == ";" and _DECIMAL_COMMA.fullmatch(answer):
        raise RowError(
            f"the answer {answer} is ambiguous: write {answer.replace(',', '.')} for a decimal, "
            f"or {answer.replace(',', ', ')} for a list"
        )

"""Reads rows from CSV, TSV and Excel workbooks. Every cell is text, so `025` is never 25."""

import csv
import logging
import re
from collections import deque
from collections.abc import Iterable, Iterator
from decimal import Decimal
from itertools import chain, islice
from typing import Any, BinaryIO, NamedTuple
from zipfile import ZipFile

from xdapo.data.columns import normalize_name
from xdapo.data.rows import (
    MAX_ROW_SIZE,
    TOO_LARGE,
    NoHeaderError,
    RowError,
    Rows,
    TableRow,
    check_unpacked_size,
    choose_part,
)
from xdapo.data.shapes import RowParser

HEADER_LINES = 30  # the header is among this many first lines
_LONGEST_HEADER = 100_000  # characters

log = logging.getLogger(__name__)


class _Line(NamedTuple):
    """A line of a table, split into cells at one separator."""

    number: int
    cells: list[str]
    separator: str = ""

    @property
    def names(self) -> list[str]:
        """Its cells as the names of columns, up to the last that has one."""
        names = [normalize_name(cell) for cell in self.cells]
        while names and not names[-1]:
            names.pop()
        return names


def table_rows(lines: Iterator[str], parser: RowParser, default_separator: str) -> Rows:
    """Yields a text table's rows, each numbered by the line that it starts on."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
    top = []
    for line in islice(lines, HEADER_LINES):
        top.append(line)
        if len(line) > _LONGEST_HEADER:
            break
    readings = [
        _Line(number, next(csv.reader([line], delimiter=mark, skipinitialspace=True)), mark)
        for number, line in enumerate((line[:_LONGEST_HEADER] for line in top), start=1)
        for mark in default_separator + ",;\t|"  # a header of one column shows no separator
    ]
    if header := _find_header(readings, parser):
        is_padded = f"{header.separator} " in top[header.number - 1]  # as in `question, answer`
        rest = chain(top[header.number :], lines)
        yield from _rows(_records(rest, header, is_padded, parser.is_legacy), header)


def workbook_rows(file: BinaryIO, parser: RowParser, key: str | None) -> Rows:
    """Yields the rows of the sheet that `key` names, or of the only sheet that holds problems."""
    from openpyxl import load_workbook  # slow to import

    tables, failures = {}, []
    try:
        parts = ZipFile(file).infolist()
        check_unpacked_size(sum(p.file_size for p in parts), sum(p.compress_size for p in parts))
        for sheet in load_workbook(file, read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # some programs store a wrong size
            lines = (_Line(n, list(map(_cell_text, row))) for n, row in enumerate(sheet, start=1))
            top = list(islice(lines, HEADER_LINES))
            try:
                if header := _find_header(top, parser):
                    tables[sheet.title] = header, chain(top[header.number :], lines)
            except NoHeaderError as error:
                failures.append(NoHeaderError(f"in the sheet {sheet.title}, {error}"))
        if not tables:
            raise failures[0] if failures else NoHeaderError("every sheet is empty")
        header, rest = choose_part(tables, key, "sheets")
        width = len(header.names)
        cut = (line._replace(cells=(line.cells + [""] * width)[:width]) for line in rest)
        yield from _rows(cut, header)
    except RowError:
        raise
    except Exception as error:  # zipfile, the XML parser and openpyxl each have many
        advice = "unzip it if it is an archive, or save it as .xlsx"
        raise RowError(f"this is no whole Excel workbook ({error}): {advice}") from None


def _cell_text(cell: Any) -> str:
    """Returns a workbook's cell as text. A number has the 15 digits that a spreadsheet keeps."""
    if isinstance(value := cell.value, str):  # control characters are stored as in _x000D_
        text = re.sub("_x(00[01][0-9A-F])_", lambda code: chr(int(code[1], 16)), value)
        return text.replace("\r\n", "\n")
    if type(value) not in (int, float):
        return "" if value is None else str(value).removesuffix(" 00:00:00")
    if cell.number_format.endswith("%"):
        return f"{Decimal(f'{value * 100:.15g}'):f}%"
    return f"{value:.14E}" if abs(value) >= 1e15 else f"{Decimal(f'{value:.15g}'):f}"


def _find_header(lines: list[_Line], parser: RowParser) -> _Line | None:
    """Returns the first line that names a question and an answer; failing that, one of them.

    Where rows need no question column, that can be the first line. An empty table has no header.
    """
    if not (lines := [line for line in lines if "".join(line.cells).strip(", ;\t|")]):
        return None
    first = max((line for line in lines if line.number == lines[0].number), key=_width)
    ranks = [parser.rank_header(line.names) for line in lines]
    header = lines[ranks.index(max(ranks))]
    # Under an unknown header, a cell of data such as "text" can pass for a column's name.
    top = next(line for line in lines if line.separator == header.separator)
    is_data = header.number > top.number and _width(top) >= len(header.names) > 1
    if max(ranks) == 0 or (max(ranks) == 1 and is_data):
        if parser.needs_question_column:
            shown = f"{(first.separator or ',').join(first.cells).strip()!r:.120}"
            raise NoHeaderError(
                f"no header has {parser.wanted_question}; the first line is {shown}"
            )
        header = first
    if header.number > first.number:
        log.info("the header is on line %d; skipped above it: %.80r", header.number, first.cells[0])
    if twice := [name for name in header.names if name and header.names.count(name) > 1]:
        raise RowError(f"two columns are named {twice[0]}", header.number)
    return header


def _width(line: _Line) -> int:
    return sum(map(bool, line.cells))


def _records(
    lines: Iterator[str], header: _Line, is_padded: bool, is_legacy: bool
) -> Iterator[_Line]:
    """Yields each record, which may span several lines."""
    number, width, separator = header.number + 1, len(header.names), header.separator
    taken: list[str] = []
    unread: deque[str] = deque()

    def record_lines() -> Iterator[str]:
        size = 0
        while (line := unread.popleft() if unread else next(lines, None)) is not None:
            taken.append(line)
            if (size := size + len(line)) > MAX_ROW_SIZE:
                raise RowError(f"{TOO_LARGE}, or a quote is never closed", number)
            yield line

    while True:
        cells, failure = [], None
        try:
            dialect = {"delimiter": separator, "skipinitialspace": is_padded, "strict": True}
            cells = next(csv.reader(record_lines(), **dialect), [])  # type: ignore[arg-type]
        except csv.Error as error:
            failure = str(error).replace("\t", "tab")
        if not taken:
            return
        # Spreadsheets quote a TSV's cells, but most programs write quotes as they stand.
        are_rows = [line.rstrip("\n").count("\t") == width - 1 for line in taken]
        are_merged = len(taken) > 1 and all(are_rows) and width > 1 and not is_legacy
        if separator == "\t" and are_rows[0] and (len(cells) < width or are_merged):
            unread.extendleft(reversed(taken[1:]))
            del taken[1:]
            cells = taken[0].rstrip("\n").split("\t")
        elif failure:
            advice = 'a cell that begins with " must be quoted, with its own quotes doubled'
            raise RowError(f"a quote is misplaced or never closed ({failure}); {advice}", number)
        yield _Line(number, [cell.strip() for cell in cells] if is_padded else cells, separator)
        number += len(taken)
        taken.clear()


def _rows(lines: Iterable[_Line], header: _Line) -> Rows:
    names, width = header.names, len(header.names)
    for number, cells, separator in lines:
        pairs = list(zip(names, cells, strict=False))
        is_header = all(len(c) < _LONGEST_HEADER and normalize_name(c) == n for n, c in pairs)
        if is_header or not "".join(cells).strip():  # joined files repeat their header
            continue
        if len(cells) < width or "".join(cells[width:]).strip():
            raise RowError(
                f"the header has {width} cells, but this has {len(cells)}, from {cells[0]!r:.40} "
                f"on; a cell that holds {separator!r} or a line break must be quoted",
                number,
            )
        yield number, TableRow({name: cell for name, cell in pairs if name}, separator)

"""Opens a data file, and passes it to its format's reader."""

import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from xopen import xopen

from xdapo.config import Source
from xdapo.data.json_rows import json_rows
from xdapo.data.rows import MAX_ROW_SIZE, RowError, Rows, check_unpacked_size, refuse_split
from xdapo.data.shapes import RowParser
from xdapo.data.table_rows import table_rows, workbook_rows
from xdapo.errors import InputError

_JSON, _TABLES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
_ARROW = (".parquet", ".arrow", ".feather")
SUFFIXES = (*_JSON, *_TABLES, *_ARROW, ".xlsx")
_UNREADABLE: dict[bytes | tuple[bytes, ...], str] = {
    b"\xd0\xcf\x11\xe0": "an .xls or encrypted workbook: save it as a plain .xlsx",
    b"version https://git-lfs": "only a Git LFS pointer: run `git lfs pull`",
    (b"\x1f\x8b", b"\x28\xb5\x2f\xfd"): "compressed twice: unpack it",
}


def suffix(name: str) -> str:
    """Returns a file name's suffix in lower case, looking past that of its compression."""
    return Path(re.sub(r"\.(gz|zstd?|bz2|xz)\Z", "", name.lower())).suffix


@contextmanager
def naming_file_in_errors(file: str) -> Iterator[None]:
    """Turns any error of reading a file into an `InputError` that names the file and the row."""
    try:
        yield
    except RowError as error:
        where = f"{file}, row {error.row}" if error.row else file
        raise InputError(f"{where}: {error}") from None
    except (OSError, EOFError, UnicodeError) as error:
        raise InputError(f"cannot read {file}: {error}") from None


def read_rows(
    path: Path,
    source: Source,
    parser: RowParser,
    key: str | None = None,
    with_repeats: bool = False,
) -> Rows:
    """Yields a file's numbered rows. `key` picks a JSON object's list, or a workbook's sheet."""
    if not path.is_dir():
        # Opened by its descriptor, the file has no name for xopen to trust over its content.
        with open(os.open(path, os.O_RDONLY), "rb") as file:
            content, kind = _unpacked(file), suffix(path.name)
            start = content.peek(64)
            for marks, what in _UNREADABLE.items():
                if start.startswith(marks):
                    raise RowError(f"this is {what}")
            if start.startswith(b"PK\x03\x04"):
                return (yield from workbook_rows(content, parser, key))
            if kind not in _ARROW and not start.startswith(b"PAR1"):
                return (yield from _text_rows(content, kind, source, parser, key))
            if content is not file:
                raise RowError("this is compressed twice: unpack it")
    from xdapo.data.arrow_rows import arrow_rows  # pyarrow is slow to import

    refuse_split(key)
    yield from arrow_rows(path, None if with_repeats else parser)


def _unpacked(file: io.BufferedReader) -> io.BufferedReader:
    """Returns the file's content. A first pass refuses a damaged file or a decompression bomb."""
    if (content := xopen(file, "rb", threads=0)) is file:
        return file
    if file.seekable():
        try:
            while content.read(1 << 20):
                check_unpacked_size(content.tell(), file.tell())
        except RowError:
            raise
        except Exception as error:  # each format has errors of its own
            raise RowError(f"this is not a whole compressed file: {error}") from None
        content.seek(0)
    return io.BufferedReader(content)  # type: ignore[arg-type]


def _text_rows(
    content: io.BufferedReader, kind: str, source: Source, parser: RowParser, key: str | None
) -> Rows:
    encoding = json.detect_encoding(start := content.peek(64))
    has_mark = encoding in ("utf-8-sig", "utf-16", "utf-32")
    lines = _lines(io.TextIOWrapper(content, encoding if has_mark else source.encoding or encoding))
    first = start.lstrip(b"\0\xef\xbb\xbf\xfe\xff \t\r\n")[:1]
    if kind in _JSON or first == b"{" or (first == b"[" and kind not in _TABLES):
        return json_rows(lines, parser, key, is_lines=kind != ".json")
    refuse_split(key)
    return table_rows(lines, parser, "\t" if kind == ".tsv" else ",")


def _lines(text: io.TextIOWrapper) -> Iterator[str]:
    """Yields the lines. One that is longer than a row may be comes in pieces."""
    number = 1
    try:
        while line := text.readline(MAX_ROW_SIZE + 1):
            yield line.lstrip("\ufeff")  # joined files have a byte-order mark before each part
            number += line.endswith("\n")
    except UnicodeDecodeError as error:
        raise RowError(
            f"byte {error.object[error.start]:#04x} is not {error.encoding.upper()} text; "
            "save the file as UTF-8, or name its encoding, such as encoding=cp1252",
            number + error.object[: error.start].count(b"\n"),
        ) from None

"""Opens a data file, and passes it to its format's reader."""

import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from xopen import xopen

from xdapo.config import Source
from xdapo.data.json_rows import json_rows
from xdapo.data.rows import RowError, Rows, check_unpacked_size, refuse_split
from xdapo.data.shapes import RowParser
from xdapo.data.table_rows import table_rows, workbook_rows
from xdapo.errors import InputError

_JSON, _TABLES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
_ARROW = (".parquet", ".arrow", ".feather")
SUFFIXES = (*_JSON, *_TABLES, *_ARROW, ".xlsx")
_UNREADABLE = {
    (b"\xd0\xcf\x11\xe0",): "an .xls or encrypted workbook: save it as a plain .xlsx",
    (b"version https://git-lfs",): "only a Git LFS pointer: run `git lfs pull`",
    (b"PAR1", b"PK\x03\x04", b"\x1f\x8b", b"\x28\xb5\x2f\xfd"): "compressed twice: unpack it",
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
    except (OSError, EOFError) as error:
        raise InputError(f"cannot read {file}: {error}") from None


def read_rows(
    path: Path,
    source: Source,
    parser: RowParser,
    key: str | None = None,
    with_repeats: bool = False,
) -> Rows:
    """Yields a file's numbered rows. `key` picks a JSON object's list, or a workbook's sheet."""
    with ExitStack() as stack:
        # Opened by its descriptor, the file has no name for xopen to trust over its content.
        file = (
            None if path.is_dir() else stack.enter_context(open(os.open(path, os.O_RDONLY), "rb"))
        )
        if not file or path.suffix.lower() in _ARROW or file.peek(4).startswith(b"PAR1"):
            from xdapo.data.arrow_rows import arrow_rows  # pyarrow is slow to import

            refuse_split(key)
            yield from arrow_rows(path, None if with_repeats else parser)
        elif file.peek(4).startswith(b"PK\x03\x04"):
            yield from workbook_rows(file, parser, key)
        else:
            yield from _text_rows(_unpacked(file), suffix(path.name), source, parser, key)


def _text_rows(
    stream: io.BufferedReader, kind: str, source: Source, parser: RowParser, key: str | None
) -> Rows:
    start = stream.peek(64)
    for marks, what in _UNREADABLE.items():
        if start.startswith(marks):
            raise RowError(f"this is {what}")
    encoding = json.detect_encoding(start)
    has_mark = encoding in ("utf-8-sig", "utf-16", "utf-32")
    text = io.TextIOWrapper(stream, encoding if has_mark else source.encoding or encoding)
    first = start.lstrip(b"\0\xef\xbb\xbf\xfe\xff \t\r\n")[:1]
    if kind in _JSON or first == b"{" or (first == b"[" and kind not in _TABLES):
        return json_rows(text, parser, key, is_lines=kind != ".json")
    refuse_split(key)
    return table_rows(text, parser, "\t" if kind == ".tsv" else ",")


def _unpacked(file: io.BufferedReader) -> io.BufferedReader:
    """Returns the file's content. A first pass refuses a damaged file or a decompression bomb."""
    content = xopen(file, "rb", threads=0)
    if content is not file and file.seekable():
        size = 0
        while True:
            try:
                if not (piece := content.read(1 << 20)):
                    break
            except Exception as error:  # each format has errors of its own
                raise RowError(f"this is not a whole compressed file: {error}") from None
            check_unpacked_size(size := size + len(piece), file.tell())
        file.seek(0)
        content = xopen(file, "rb", threads=0)
    return io.BufferedReader(content)  # type: ignore[arg-type]

"""Opens a data file, detects its format, and passes it to that format's reader."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from xdapo.config import Source
from xdapo.data.json_rows import json_rows
from xdapo.data.rows import RowError, Rows, refuse_split
from xdapo.data.shapes import RowParser
from xdapo.data.table_rows import table_rows
from xdapo.errors import InputError

_JSON, _TABLES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
SUFFIXES = (*_JSON, *_TABLES, ".parquet")

# Text packs about 5 to 1, and 80 to 1 where each row comes 100 times in a row.
MAX_GZIP_RATIO = 200
_GZIP_ALLOWANCE = 8_000_000  # bytes that may unpack at any ratio

# UTF-32's marks begin with UTF-16's, so they go first.
_ENCODINGS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    ((codecs.BOM_UTF8,), "utf-8"),
)
_UNREADABLE_FORMATS = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "a workbook or a zip archive: save it as CSV or unzip it",
    (b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh9"): "compressed, but not by gzip: unpack it",
    (b"version https://git-lfs",): "only a Git LFS pointer: run `git lfs pull`",
    (b"PAR1", b"\x1f\x8b"): "compressed twice: gunzip it",
}


def suffix(name: str) -> str:
    """Returns a file name's suffix in lower case, looking past `.gz`."""
    return Path(name.lower().removesuffix(".gz")).suffix


@contextmanager
def naming_file_in_errors(file: str) -> Iterator[None]:
    """Turns any error of reading a file into an `InputError` that names the file and the row."""
    try:
        yield
    except RowError as error:
        where = f"{file}, row {error.row}" if error.row else file
        raise InputError(f"{where}: {error}") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{file} is not a whole gzip file: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {file}: {error}") from None


def read_rows(
    path: Path,
    source: Source,
    parser: RowParser,
    key: str | None = None,
    with_repeats: bool = False,
) -> Rows:
    """Yields a file's numbered rows, whatever its format.

    `key` picks one of the lists in a JSON object. Without `with_repeats`, parquet gives None for a
    row that repeats an earlier one.
    """
    kind = suffix(path.name)
    with path.open("rb") as file:
        start = file.peek(4)
        if start.startswith(b"PAR1") or path.suffix.lower() == ".parquet":
            from xdapo.data.parquet_rows import parquet_rows  # pyarrow is slow to import

            refuse_split(key)
            yield from parquet_rows(path, parser, with_repeats)
            return
        is_gzip = start.startswith(b"\x1f\x8b")
        stream = _gunzip(file) if is_gzip else file
        start = stream.peek(64)
        for marks, what in _UNREADABLE_FORMATS.items():
            if start.startswith(marks):
                raise RowError(f"this is {what}")
        by_mark = (name for marks, name in _ENCODINGS if start.startswith(marks))
        encoding = next(by_mark, source.encoding)
        if not encoding and start[:2].count(0) == 1:
            raise RowError("it is not UTF-8 text: name its encoding, such as encoding=utf-16-le", 1)
        text = io.TextIOWrapper(stream, encoding or "utf-8")
        first = start.lstrip(b"\0\xef\xbb\xbf\xfe\xff \t\r\n")[:1]
        if kind in _JSON or first == b"{" or (first == b"[" and kind not in _TABLES):
            yield from json_rows(text, parser, key)
        else:
            refuse_split(key)
            yield from table_rows(text, parser, "\t" if kind == ".tsv" else ",")


def _gunzip(file: io.BufferedReader) -> io.BufferedReader:
    """Returns the unpacked stream, after refusing a decompression bomb.

    Unpacking is far faster than parsing, so the check is a pass of its own.
    """
    content = gzip.GzipFile(fileobj=file)
    if file.seekable():
        while content.read(1 << 20):
            if content.tell() > max(_GZIP_ALLOWANCE, MAX_GZIP_RATIO * file.tell()):
                raise RowError(
                    f"it unpacks to over {MAX_GZIP_RATIO} times its size, which is the limit; "
                    "if that is meant, gunzip it"
                )
        content.rewind()
    return io.BufferedReader(content)

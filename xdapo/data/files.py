"""Rows out of JSONL and parquet files."""

import codecs
import json
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from xdapo.errors import InputError

Row = dict[str, Any]

# UTF-32's marks begin with UTF-16's, so they go first.
_ENCODINGS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


class WrittenFloat(float):
    """A JSON number that remembers its digits, so that a gold never passes through rounding."""

    exact: Decimal

    def __new__(cls, text: str) -> "WrittenFloat":
        number = super().__new__(cls, text)
        number.exact = Decimal(text)
        return number


def read_rows(path: Path) -> Iterator[tuple[int, Row]]:
    """Each row with its number, counted from 1; in JSONL that is its line."""
    if not path.exists():
        raise InputError(f"no data file at {path}")
    if path.is_dir():
        raise InputError(f"{path} is a folder: name a JSONL or parquet file")
    try:
        with path.open("rb") as file:
            start = file.read(4)
        if start == b"PAR1" or path.suffix.lower() == ".parquet":
            yield from _parquet_rows(path)
        else:
            yield from _jsonl_rows(path, start)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error}") from None


def _parquet_rows(path: Path) -> Iterator[tuple[int, Row]]:
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=4096)
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), start=1)
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a whole parquet file: {error}") from None


def _jsonl_rows(path: Path, start: bytes) -> Iterator[tuple[int, Row]]:
    encoding = next((name for marks, name in _ENCODINGS if start.startswith(marks)), "utf-8")
    try:
        with path.open(encoding=encoding) as file:
            for number, line in enumerate(file, start=1):
                # Joined files have a byte-order mark at the start of each part.
                if text := line.lstrip("\ufeff").strip():
                    yield number, _parse(text, f"{path}, row {number}")
    except UnicodeError as error:
        raise InputError(f"{path} is neither parquet nor JSONL in UTF-8: {error}") from None


def _parse(line: str, where: str) -> Row:
    advice = "the file must be parquet, or JSONL with one object on each line"
    try:
        row = json.loads(line, parse_float=WrittenFloat)
    except (ValueError, RecursionError) as error:
        cause = (
            f"{error.msg}, column {error.colno}"
            if isinstance(error, json.JSONDecodeError)
            else error
        )
        raise InputError(f"{where}: not valid JSON ({cause}); {advice}") from None
    if not isinstance(row, dict):
        raise InputError(f"{where}: not a JSON object; {advice}")
    return row

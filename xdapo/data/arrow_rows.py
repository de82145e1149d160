"""Reads rows from parquet, Arrow files and a `datasets.Dataset`, in batches that fit the memory.

Repeats are found column by column, which is far faster than row by row. That matters for
DAPO-Math-17k, which holds each of its problems 100 times.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import compress, pairwise
from operator import eq, not_
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.parquet as pq

from xdapo.data.rows import MAX_ROW_SIZE, TOO_LARGE, Row, RowError, Rows, check_nesting
from xdapo.data.shapes import RowParser

if TYPE_CHECKING:
    from datasets import Dataset

_BATCH_ROWS = 1024
_BATCH_BYTES = 512_000_000  # at worst
_REMEMBERED = 200_000  # rows; repeats of later ones are found by their ids, more slowly


def arrow_rows(path: Path, parser: RowParser | None) -> Rows:
    """Yields the rows of a file or a folder. With no `parser`, repeats are read like other rows."""
    kind = "Arrow" if path.is_dir() or path.suffix.lower() in (".arrow", ".feather") else "parquet"
    try:
        if kind == "parquet":
            yield from _rows(_parquet_batches(path), pa.RecordBatch.to_pylist, parser)
            return
        from datasets import Dataset  # slow to import

        if path.is_dir():
            yield from dataset_rows(Dataset.load_from_disk(path), parser)
            return
        file = pa.memory_map(str(path))
        open_arrow = pa.ipc.open_file if file.read_at(6, 0) == b"ARROW1" else pa.ipc.open_stream
        yield from dataset_rows(Dataset(open_arrow(file).read_all(), fingerprint="0"), parser)
    except (pa.ArrowException, OSError, ValueError, OverflowError, KeyError) as error:
        cause = str(error).strip().split("\n")[0]
        raise RowError(f"not a whole {kind} file: {cause}") from None


def dataset_rows(dataset: "Dataset", parser: RowParser | None) -> Rows:
    """Yields a `Dataset`'s rows. `datasets` converts them, since it decodes its JSON columns."""
    tables = dataset.with_format("arrow").iter(_BATCH_ROWS)
    batches = (batch for table in tables for batch in table.combine_chunks().to_batches())

    def convert(batch: pa.RecordBatch) -> list[Row]:
        return list(type(dataset)(pa.table(batch), fingerprint="0").to_list())

    return _rows(batches, convert, parser)


def _rows(
    batches: Iterable[pa.RecordBatch],
    convert: Callable[[pa.RecordBatch], list[Row]],
    parser: RowParser | None,
) -> Rows:
    seen: dict[Hashable, int] = {}  # the number of the first row with each question and answer
    done = 0
    for batch in batches:
        numbers = range(done + 1, done + len(batch) + 1)
        if batch.nbytes > MAX_ROW_SIZE:
            for place, number in enumerate(numbers):
                if batch.slice(place, 1).nbytes > MAX_ROW_SIZE:
                    raise RowError(TOO_LARGE, number)
        firsts = list(numbers)
        if parser:
            read = [batch[i] for i, name in enumerate(batch.column_names) if parser.may_read(name)]
            first_of = seen.setdefault if len(seen) < _REMEMBERED else seen.get
            firsts = list(map(first_of, _row_keys(read, len(batch)), numbers))
        if any(is_fresh := list(map(eq, firsts, numbers))):
            rows = convert(_widen_float32(batch.filter(is_fresh)))
            for number, row in zip(compress(numbers, is_fresh), rows, strict=True):
                check_nesting(row, number)
                yield number, row
        if repeats := list(compress(firsts, map(not_, is_fresh))):
            yield numbers[-1], repeats
        done += len(batch)


def _row_keys(arrays: list[pa.Array], count: int) -> list[Hashable]:
    return list(zip(*map(_keys, arrays), strict=True)) if arrays else [()] * count


def _keys(array: pa.Array) -> list[Hashable]:
    """Returns a key for each value, equal only where the values are. `to_pylist` is far slower."""
    kind = array.type
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return list(array.to_pylist())
    if pa.types.is_struct(kind) and not array.null_count:
        return _row_keys(array.flatten(), len(array))
    if (pa.types.is_list(kind) or pa.types.is_large_list(kind)) and not array.null_count:
        items, offsets = _keys(array.flatten()), array.offsets.to_pylist()
        first = offsets[0]  # not 0 in a slice of a longer array
        return [tuple(items[start - first : end - first]) for start, end in pairwise(offsets)]
    return [repr(value) for value in array.to_pylist()]


def _parquet_batches(path: Path) -> Iterator[pa.RecordBatch]:
    """Yields a file's batches. Rows that are too large on average are refused unread."""
    file, done = pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False), 0
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        chunks, count = [group.column(i) for i in range(group.num_columns)], max(group.num_rows, 1)
        size = sum(max(chunk.total_uncompressed_size, chunk.num_values) for chunk in chunks)
        if size > MAX_ROW_SIZE * count * 1.01:  # some of it is headers
            which = "" if count == 1 else f"this row or one of the next {count - 1} is "
            raise RowError(which + TOO_LARGE, done + 1)
        # Every row may repeat one value that fills its column's whole dictionary.
        dictionaries = sum(
            (chunk.data_page_offset - chunk.dictionary_page_offset)
            * chunk.total_uncompressed_size
            // max(chunk.total_compressed_size, 1)
            for chunk in chunks
            if chunk.has_dictionary_page
        )
        fitting = int(_BATCH_BYTES // max(dictionaries, size // count, 1))
        yield from file.iter_batches(max(1, min(_BATCH_ROWS, fitting)), [index], use_threads=False)
        done += group.num_rows


def _widen_float32(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Widens float32 columns through text. Widened directly, 0.1 would become 0.10000000149."""
    for index, field in enumerate(batch.schema):
        if field.type == pa.float32():
            wide = batch[index].cast(pa.string()).cast(pa.float64())
            batch = batch.set_column(index, field.name, wide)
    return batch

"""Reads rows from parquet, in batches small enough that no file can fill the memory."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from xdapo.data.repeats import RepeatFinder
from xdapo.data.rows import MAX_NESTING, MAX_ROW_SIZE, TOO_DEEP, TOO_LARGE, RowError, Rows
from xdapo.data.shapes import RowParser

_BATCH_ROWS = 1024
_BATCH_BYTES = 512_000_000  # at worst


def parquet_rows(path: Path, parser: RowParser, with_repeats: bool) -> Rows:
    """Yields a file's rows. Unless `with_repeats`, a row that repeats an earlier one is None."""
    finder, done = RepeatFinder(parser), 0
    try:
        file = pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
        if _depth(pa.struct(file.schema_arrow)) > MAX_NESTING:
            raise RowError(TOO_DEEP, 1)
        for group in range(file.num_row_groups):
            size = _batch_size(file.metadata.row_group(group), done)
            for batch in file.iter_batches(size, [group], use_threads=False):
                _check_sizes(batch, done)
                fresh = list(range(len(batch))) if with_repeats else finder.new_places(batch)
                taken = _widen_float32(batch.take(fresh)).to_pylist() if fresh else []
                rows = dict(zip(fresh, taken, strict=True))
                yield from enumerate(map(rows.get, range(len(batch))), start=done + 1)
                done += len(batch)
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        cause = str(error).strip().split("\n")[0]
        raise RowError(f"not a whole parquet file: {cause}", done + 1 if done else None) from None


def _depth(kind: pa.DataType) -> int:
    depth, level = 0, [kind]
    while level := [item.field(i).type for item in level for i in range(item.num_fields)]:
        depth += 1
    return depth


def _batch_size(group: pq.RowGroupMetaData, done: int) -> int:
    """Returns how many rows to unpack at once. Rows too large on average are refused unread."""
    chunks = [group.column(i) for i in range(group.num_columns)]
    size = sum(max(chunk.total_uncompressed_size, chunk.num_values) for chunk in chunks)
    if size > MAX_ROW_SIZE * max(group.num_rows, 1) * 1.01:  # some of it is headers
        where = (
            "" if group.num_rows == 1 else f"this row or one of the next {group.num_rows - 1} is "
        )
        raise RowError(where + TOO_LARGE, done + 1)
    # Every row may repeat one value that fills its column's whole dictionary.
    dictionaries = sum(
        (chunk.data_page_offset - chunk.dictionary_page_offset)
        * chunk.total_uncompressed_size
        // max(chunk.total_compressed_size, 1)
        for chunk in chunks
        if chunk.has_dictionary_page
    )
    worst_row = max(dictionaries, size // max(group.num_rows, 1), 1)
    return max(1, min(_BATCH_ROWS, int(_BATCH_BYTES // worst_row)))


def _check_sizes(batch: pa.RecordBatch, done: int) -> None:
    if batch.nbytes > MAX_ROW_SIZE:
        for place in range(len(batch)):
            if batch.slice(place, 1).nbytes > MAX_ROW_SIZE:
                raise RowError(TOO_LARGE, done + place + 1)


def _widen_float32(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Widens float32 columns through text. Widened directly, 0.1 would become 0.10000000149."""
    columns = [
        column.cast(pa.string()).cast(pa.float64()) if column.type == pa.float32() else column
        for column in batch.columns
    ]
    return pa.record_batch(columns, names=batch.schema.names)

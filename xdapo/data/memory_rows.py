"""Reads the rows of data that was given in memory, as a file of them would be read."""

from copy import deepcopy

from xdapo.config import Source
from xdapo.config.in_memory import InMemoryData
from xdapo.data.rows import Row, RowError, Rows, check_nesting
from xdapo.data.shapes import RowParser
from xdapo.data.splits import choose_split
from xdapo.errors import InputError

_EXACT_INTEGERS = 2**53  # a float holds every integer below this


def memory_rows(
    data: InMemoryData, source: Source, parser: RowParser, *, held_out: bool, with_repeats: bool
) -> tuple[str, Rows]:
    """Returns a name for messages, and the rows. A `DatasetDict` gives those of one split."""
    name, split = str(data), ""
    if source.subset:
        raise InputError(f"subset={source.subset} has no effect: {data} has no subsets")
    if data.kind == "DatasetDict":
        sizes = {split: [f"{len(table)} rows"] for split, table in data.tables.items()}
        split = choose_split(source, sizes, held_out)
        name = f"{data} ({split})"
    elif source.split:
        raise InputError(f"split={source.split} has no effect: {data} has no splits")
    table = data.tables[split]
    if not isinstance(table, list):
        from xdapo.data.arrow_rows import dataset_rows  # pyarrow is slow to import

        return name, _checked(dataset_rows(table, None if with_repeats else parser), parser)
    if data.kind == "DataFrame":
        return name, _checked(_frame_rows(table, parser), parser)
    return name, _checked(enumerate(table, start=1), parser)


def _checked(rows: Rows, parser: RowParser) -> Rows:
    """Yields a copy of each row, so that a judger that changes a column spares the config."""
    for number, row in rows:
        if isinstance(row, dict):
            check_nesting(row, number)
            if "path" in row and not parser.may_be_row(row):
                raise RowError(
                    f"no value in {parser.wanted_question}; it has {', '.join(row):.300}. If it is "
                    f"meant as a source, its keys can be {', '.join(Source.model_fields)}",
                    number,
                )
        yield number, deepcopy(row)


def _frame_rows(rows: list[Row], parser: RowParser) -> Rows:
    """Yields a DataFrame's rows with the integers restored that pandas has made floats.

    It does that to a column with a missing value or one decimal, and a gold 4 must not become 4.0.
    """
    names = rows[0] if rows else ()
    widened = [name for name in names if _is_integers_with_gaps(rows, name)]
    for number, row in enumerate(rows, start=1):
        restored = row | {name: int(row[name]) for name in widened if row[name] is not None}
        column = parser.answer_in(restored)
        gold = restored.get(column or "")
        if column and isinstance(gold, float) and gold.is_integer():
            if abs(gold) >= _EXACT_INTEGERS:
                raise RowError(
                    f"the answer {gold} is a float too large to be exact, so pandas may have "
                    "rounded it: give that column as text",
                    number,
                )
            restored[column] = int(gold)
        yield number, restored


def _is_integers_with_gaps(rows: list[Row], column: str) -> bool:
    values = [row[column] for row in rows if row[column] is not None]
    return len(values) < len(rows) and all(
        isinstance(value, float) and value.is_integer() and abs(value) < _EXACT_INTEGERS
        for value in values
    )

"""Takes a copy of data that is given in memory, so that a frozen config can hold it.

Neither `datasets` nor `pandas` is imported here: if the user has not loaded one, no value can be of
its types. `xdapo.data.memory_rows` reads the copy.
"""

import math
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import TYPE_CHECKING, Any, Literal
from uuid import UUID

import numpy as np

if TYPE_CHECKING:
    from datasets import Dataset
    from pandas import DataFrame  # type: ignore[import-untyped, unused-ignore]

# What a JSON or parquet file can hold. These are immutable, and print the same in every process,
# which the data digest relies on.
_SCALARS = (str, int, float, bytes, Decimal, date, time, timedelta, UUID)


@dataclass(frozen=True)
class InMemoryData:
    """The rows of a list, a DataFrame, a `Dataset` or a `DatasetDict`.

    It prints as a short description, so that no log, error or stored config holds the rows.
    """

    kind: Literal["list", "DataFrame", "Dataset", "DatasetDict"]
    # By split, or under "" if it has none. A `Dataset` stays in Arrow, since it may be huge.
    tables: "dict[str, list[dict[str, Any]] | Dataset]" = field(hash=False)
    where: str = field(default="", compare=False)  # its place in the config, such as data.train.1

    def __repr__(self) -> str:
        size = f"{self.kind} of {sum(map(len, self.tables.values()))} rows"
        return f"<{self.where}: {size}>" if self.where else f"<{size}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, InMemoryData) and self._identity() == other._identity()

    def _identity(self) -> tuple[str, dict[str, Any]]:
        # A `Dataset` compares by address, but its fingerprint follows from its contents.
        return self.kind, {k: getattr(v, "_fingerprint", v) for k, v in self.tables.items()}


def is_table(value: Any) -> bool:
    """Returns whether this is a DataFrame, or one of the data set types of `datasets`."""
    names = ("Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict")
    return _is_instance(value, "pandas", "DataFrame") or _is_instance(value, "datasets", *names)


def copy_data(value: Any) -> InMemoryData:
    """Returns a copy that later changes to `value` do not reach, or raises `ValueError`."""
    if isinstance(value, list | tuple):
        return InMemoryData("list", {"": _copy_rows(value, "list")})
    if _is_instance(value, "pandas", "DataFrame"):
        return InMemoryData("DataFrame", {"": _copy_rows(_frame_rows(value), "DataFrame")})
    if _is_instance(value, "datasets", "Dataset"):
        return InMemoryData("Dataset", {"": _copy_dataset(value)})
    if _is_instance(value, "datasets", "DatasetDict"):
        splits = {str(name): _copy_dataset(dataset) for name, dataset in value.items()}
        return InMemoryData("DatasetDict", splits)
    if is_table(value) or isinstance(value, Iterator):
        raise ValueError(
            f"this {type(value).__name__} is a stream, but a run needs all its rows at the start: "
            "give a list of them, such as list(rows), or load the data set without streaming"
        )
    shown = repr(value) if isinstance(value, str | int | float | None) else type(value).__name__
    raise ValueError(
        f"a source is a path or a c.Source, not {shown}; "
        "data in memory is a Dataset, a pandas DataFrame or a list of dicts"
    )


def _is_instance(value: Any, library: str, *classes: str) -> bool:
    module = sys.modules.get(library)
    return isinstance(value, tuple(getattr(module, name, ()) for name in classes))


def _copy_dataset(dataset: "Dataset") -> "list[dict[str, Any]] | Dataset":
    """Returns the columns that `dataset[i]` shows, without a format such as numpy or torch."""
    shown = dataset.format
    if shown["type"] == "custom":  # `with_transform` makes its rows only as they are read
        return _copy_rows(dataset, "Dataset")
    unformatted = dataset.with_format(None)
    if shown["output_all_columns"] or shown["columns"] == dataset.column_names:
        return unformatted
    return unformatted.select_columns(shown["columns"])


def _frame_rows(frame: "DataFrame") -> Iterator[dict[Any, Any]]:
    # An index with a name was a column once. One without only numbers the rows.
    if named := [name for name in frame.index.names if name is not None and name not in frame]:
        frame = frame.reset_index(named)
    if frame.columns.has_duplicates:
        twice = frame.columns[frame.columns.duplicated()][0]
        raise ValueError(f"two columns of the DataFrame are named {twice}")
    # `to_dict` would widen a float32 0.1 to 0.10000000149.
    names, columns = list(frame.columns), [column.array for _, column in frame.items()]
    return (dict(zip(names, cells, strict=True)) for cells in zip(*columns, strict=True))


def _copy_rows(rows: Iterable[Any], kind: str) -> list[dict[str, Any]]:
    copied = []
    for number, row in enumerate(rows, start=1):
        try:
            if not isinstance(row, Mapping):
                raise ValueError(f"each row must be a dict, not {type(row).__name__}")
            copied.append(_file_value(row, column=""))
        except RecursionError:
            raise ValueError(f"row {number} of the {kind} holds itself, or is too deep") from None
        except ValueError as error:
            raise ValueError(f"row {number} of the {kind}: {error}") from None
    return copied


def _file_value(value: Any, column: str) -> Any:
    """Returns a copy of a value as a data file would give it: built-in types, None if missing."""
    if value is None or type(value) in (str, int):  # most values, so it comes first
        return value
    if isinstance(value, Mapping):
        fields = {str(key): _file_value(item, column or str(key)) for key, item in value.items()}
        if len(fields) < len(value):
            raise ValueError("two keys are the same as text, such as 1 and '1'")
        return fields
    if isinstance(value, list | tuple):
        return [_file_value(item, column) for item in value]
    if isinstance(value, np.floating):
        value = float(str(value))  # with the digits that it prints, whatever its precision
    elif isinstance(value, np.datetime64 | np.timedelta64):
        value = value.astype(f"{type(value).__name__}[us]").item()  # nanoseconds give an integer
    elif hasattr(value, "tolist"):  # the other scalars and the arrays of NumPy and torch
        return _file_value(value.tolist(), column)
    elif isinstance(value, Enum):
        return _file_value(value.value, column)
    elif isinstance(value, os.PathLike):
        return os.fspath(value)
    if _is_missing(value):
        return None
    if not isinstance(value, _SCALARS):
        raise ValueError(
            f"the column {column} holds a value of type {type(value).__name__}, which no data "
            "file could: make it text, a number, a list or a dict"
        )
    return value


def _is_missing(value: Any) -> bool:
    if isinstance(value, float):
        return math.isnan(value)
    pandas = sys.modules.get("pandas")
    return value is None or (pandas is not None and (value is pandas.NA or value is pandas.NaT))

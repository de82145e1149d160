"""The config of the data: where the problems come from, and how they become prompts."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from inspect import iscoroutinefunction
from typing import Annotated, Any, Literal, Self

from pydantic import (
    InstanceOf,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_serializer,
    field_validator,
    model_validator,
)

from xdapo.config.base import Section, Text, is_function
from xdapo.config.in_memory import InMemoryData, copy_data, is_table
from xdapo.config.resuming import OnResume


class ReadingSection(Section):
    """These settings say how rows are read. A `Source` that leaves one at None takes `Data`'s."""

    question_column: Text | None = None
    """The column that holds the question; `a.b` is the field `b` within the column `a`. By default
    it is found by name. On `Data`, it applies to every source that does not set its own."""

    prompt: Annotated[Callable[..., Any] | None, OnResume.LEARNING] = None
    """`prompt(row)` returns a row's question, as text or messages, in place of a column. On `Data`,
    it applies to every source that sets neither this nor `question_column`."""

    answer_column: Text | None = None
    """The column that holds the gold answer, named in the same way. By default it is found by
    name. On `Data`, it applies to every source that does not set its own."""

    require_answer: bool | None = None
    """By default a row with no gold answer is dropped, and a file is refused if most are. `True`
    refuses any such row, and `False` admits it, for a judger of your own. On `Data`, it applies to
    every source that does not set its own."""

    encoding: Text | None = None
    """The encoding of text files with no byte-order mark, such as `"cp1252"`; by default UTF-8.
    On `Data`, it applies to every source that does not set its own."""

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except (LookupError, UnicodeError):
            raise ValueError(f"{name!r} is no text encoding") from None
        return name

    @field_validator("prompt", mode="before")
    @classmethod
    def _plain_function(cls, value: Any) -> Any:
        if value is not None and (not is_function(value) or iscoroutinefunction(value)):
            raise ValueError(
                "prompt is a plain function of a row, as in lambda row: row['task']. A column's "
                "name goes in question_column, and fixed wording in data.template"
            )
        return value

    @model_validator(mode="after")
    def _one_way_to_ask(self) -> Self:
        if self.prompt and self.question_column:
            raise ValueError("question_column has no effect, since prompt gives the question")
        return self


class Source(ReadingSection):
    """One source of problems that has settings of its own, such as a weight or a split."""

    path: Text | InstanceOf[InMemoryData]
    """A file, a folder, a glob, a hub name or `"demo"`; or the rows themselves, as a
    `datasets.Dataset`, a `DatasetDict`, a pandas DataFrame or a list of dicts. It may be given by
    position."""

    weight: PositiveFloat | None = None
    """The source's mixture weight: its share of the draws, whatever its size. Give one to every
    training source, or to none."""

    split: Text | None = None
    """The split to read, of a folder, a glob, a hub name, a `DatasetDict`, or a JSON object with
    several lists; of a workbook, the sheet."""

    subset: Text | None = None
    """The subset to read, of a hub name; of a folder or a glob, the subfolder."""

    data_source: Text | None = None
    """Sets the column `data_source` to this in all of the source's rows."""

    def __init__(self, path: Any = None, **fields: Any) -> None:
        super().__init__(**(fields if path is None else {"path": path, **fields}))

    @property
    def name(self) -> str:
        """The source's name in messages and reports."""
        parts = ", ".join(filter(None, (self.subset, self.split)))
        return f"{self.path} ({parts})" if parts else str(self.path)

    @field_validator("path", mode="before")
    @classmethod
    def _check_path(cls, value: Any) -> str | InMemoryData:
        return _as_path(value)

    @field_serializer("path")
    def _describe_path(self, path: str | InMemoryData) -> str:
        return str(path)


Sources = Text | Source | tuple[Text | Source, ...]


class Data(ReadingSection):
    """The training and evaluation data, and how each question becomes a prompt."""

    train: Sources | None = None
    """The training data: a source, or a list of them. A source is a path, a `datasets.Dataset`,
    a pandas DataFrame, a list of dicts, or a `Source` of one of those. `None` leaves it to the
    variable `DATA_PATH`."""

    eval: Sources | None = None
    """The evaluation data, given in the same way. With `None`, a slice of `train` is held out."""

    holdout: PositiveInt = 256
    """The size of that held-out slice, which is at most a fifth of the problems. The demo has its
    own 96."""

    limit: PositiveInt | None = None
    """Takes only the first so many problems of each training source."""

    dedupe: bool = True
    """Merges the rows that have one question, and drops them if their answers disagree. With
    `False` every row is a problem, as where rows differ only in a seed."""

    max_prompt_tokens: PositiveInt = 2048
    """Longer prompts are dropped. Together with `sampler.max_tokens` it must fit the model's
    context and `trainer.pack_tokens`."""

    system: str | None = None
    """The system message, in place of any in the data."""

    template: str = "{problem}"
    """Wraps the user's last message, which takes the place of `{problem}`. Other braces are left
    alone."""

    chat_template: Text | None = "model"
    """`"model"` for the model's own chat template, or the path of a Jinja file. `None` is for a
    base model: the prompt is the messages, joined by blank lines."""

    template_kwargs: dict[str, Any] = {}
    """Arguments for the chat template, such as `enable_thinking`."""

    def sources(self, use: Literal["train", "eval"]) -> list[Source]:
        """Returns the sources of `train` or `eval`, each with this section's defaults."""
        return self.listed(getattr(self, use), field=f"data.{use}")

    def listed(self, given: Sources | None, field: str = "data") -> list[Source]:
        """Returns a field's sources as a list, each with this section's defaults.

        Data in memory has no path, so messages name it by `field`.
        """
        if given is None:
            return []
        if not isinstance(given, tuple):
            return [self.with_defaults(_named(given, field))]
        return [self.with_defaults(_named(item, f"{field}.{i}")) for i, item in enumerate(given)]

    def with_defaults(self, source: str | Source) -> Source:
        """Returns the source, with this section's settings where it has none."""
        if isinstance(source, str):
            source = Source(source)
        unset = [name for name in ReadingSection.model_fields if getattr(source, name) is None]
        if source.prompt or source.question_column:
            unset = [name for name in unset if name not in ("prompt", "question_column")]
        return source.replace(**{name: getattr(self, name) for name in unset})

    @field_validator("train", "eval", mode="before")
    @classmethod
    def _check_sources(cls, value: Any, field: ValidationInfo) -> Any:
        return checked_sources(value, takes_weights=field.field_name == "train")

    @field_validator("chat_template")
    @classmethod
    def _none_by_name(cls, value: str | None) -> str | None:
        return None if value == "none" else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if "{problem}" not in self.template:
            raise ValueError("template must contain {problem}")
        if self.template_kwargs and self.chat_template is None:
            raise ValueError("template_kwargs has no effect without a chat_template")
        return self


def checked_sources(value: Any, takes_weights: bool) -> Any:
    """Returns what the user gave as `Sources`, with any data in memory inside a `Source`.

    It runs before pydantic tries the union, which would give one error for each of its members.
    """
    if value is None:
        return None
    is_list = isinstance(value, list | tuple) and not _is_list_of_rows(value)
    items = tuple(map(_as_source, value if is_list else [value]))
    weighted = [item for item in items if isinstance(item, Source) and item.weight]
    if not items:
        raise ValueError("the list of sources is empty")
    if weighted and not takes_weights:
        raise ValueError("a weight has no effect here: each problem is evaluated once")
    if 0 < len(weighted) < len(items):
        raise ValueError("give a weight to every source, or to none")
    return items if is_list else items[0]


def _is_list_of_rows(items: list[Any] | tuple[Any, ...]) -> bool:
    """Returns whether a list holds the rows of one source, rather than several sources."""
    if any(isinstance(item, str | os.PathLike | Source) or is_table(item) for item in items):
        return False
    return any(isinstance(item, Mapping) and not _has_source_keys(item) for item in items)


def _has_source_keys(fields: Mapping[Any, Any]) -> bool:
    """Returns whether each key is a field of `Source`, or nearly: a misspelt one gets its error."""
    names = Source.model_fields.keys() - {
        "prompt"
    }  # which is a column too, unless it is a function
    return all(
        get_close_matches(str(key), names, cutoff=0.75) or (key == "prompt" and callable(value))
        for key, value in fields.items()
    )


def _as_source(item: Any) -> str | Source:
    if isinstance(item, Source):
        return item
    if isinstance(item, dict) and not is_table(item):  # a `DatasetDict` is a dict too
        if "path" not in item and not _has_source_keys(item):
            raise ValueError(
                "a dict that stands for a source needs a path; rows go in a list of their own, "
                "with one dict for each"
            )
        return Source.model_validate(item)
    path = _as_path(item)
    return path if isinstance(path, str) else Source(path)


def _as_path(value: Any) -> str | InMemoryData:
    if isinstance(value, InMemoryData):
        return value
    if isinstance(value, str | os.PathLike) and (path := os.fsdecode(value)):
        return path
    return copy_data(value)


def _named(source: str | Source, field: str) -> str | Source:
    if isinstance(source, Source) and isinstance(source.path, InMemoryData):
        return source.replace(path=dataclasses.replace(source.path, where=field))
    return source

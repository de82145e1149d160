"""The mark by which a field says whether it may change when a run is resumed."""

from collections.abc import Iterator, Sequence
from enum import Enum
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from xdapo.config.base import Section


class OnResume(Enum):
    """What a change of a field means for a resumed run, as in `Annotated[int, OnResume.FREE]`.

    A field with no mark takes that of the field that holds its section, and is otherwise LEARNING.
    """

    FREE = "free"
    """The field sets how fast, where or how long a run learns, or what it reports."""

    LEARNING = "learning"
    """The field alters what is learnt, so a change needs `--accept-changes`."""

    REPLAYED = "replayed"
    """As LEARNING, and a step that is only in the journal cannot be replayed after a change,
    because the trainer reads the field from the config and not from the journal."""


def resume_mark(root: type[Section], path: Sequence[str]) -> OnResume:
    """Returns the innermost mark along a path, such as `("judger", "judgers", "a", "workers")`.

    The path may come from a stored config, so every kind of a section is searched, whichever is
    chosen now. A name that is no field, such as a dict's key, keeps the mark found so far.
    """
    mark = OnResume.LEARNING
    holders: list[Any] = [root]
    for name in path:
        annotations = []
        for holder in holders:
            if get_origin(holder) is dict:
                annotations.append(get_args(holder)[1])
            elif is_section(holder) and name in holder.model_fields:
                field = holder.model_fields[name]
                mark = next((item for item in field.metadata if isinstance(item, OnResume)), mark)
                annotations.append(field.annotation)
        members = [member for annotation in annotations for member in union_members(annotation)]
        holders = [member for i, member in enumerate(members) if member not in members[:i]]
    return mark


def is_section(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, Section)


def union_members(annotation: Any) -> Iterator[Any]:
    """Yields each type that an annotation allows, without its unions and `Annotated` wrappers."""
    if get_origin(annotation) is Annotated:
        yield from union_members(get_args(annotation)[0])
    elif get_origin(annotation) in (Union, UnionType):
        for member in get_args(annotation):
            yield from union_members(member)
    else:
        yield annotation

"""Turns pydantic's errors into one line each, with the nearest spelling of a wrong name."""

from collections.abc import Iterable
from difflib import get_close_matches

from pydantic import ValidationError

from xdapo.config.base import Section

_OPTIONS = ("constrained-", "literal[")  # how pydantic names those of a union in a location


def unknown(what: str, name: str, known: Iterable[str]) -> str:
    names = [candidate for candidate in known if candidate != "kind"]
    if close := get_close_matches(name, names, n=1):
        return f"unknown {what} {name!r}; did you mean {close[0]!r}?"
    return f"unknown {what} {name!r}; the choices are {', '.join(names)}"


def explain(error: ValidationError) -> str:
    owner = next((c for c in _subclasses(Section) if c.__name__ == error.title), None)
    lines: list[str] = []
    for item in error.errors():
        location = [str(part) for part in item["loc"]]
        if item["type"] == "extra_forbidden" and owner and len(location) == 1:
            lines.append(f"{error.title}: {unknown('field', location[0], owner.model_fields)}")
            continue
        message = item["msg"].removeprefix("Value error, ")
        # A number or a word, such as "auto", fails once as each. Both go in one line.
        option = location.pop() if location and location[-1].startswith(_OPTIONS) else ""
        if option.startswith("literal[") and lines:
            lines[-1] += f" (it may also be {option.removeprefix('literal[').removesuffix(']')})"
            continue
        if item["type"] not in ("value_error", "missing"):
            message += f", not {item['input']!r}"
        if error.title != "Experiment":
            location.insert(0, error.title)
        lines.append(f"{'.'.join(location)}: {message}" if location else message)
    return "\n".join(lines)


def _subclasses(parent: type[Section]) -> list[type[Section]]:
    return [c for child in parent.__subclasses__() for c in (child, *_subclasses(child))]

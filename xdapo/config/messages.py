"""Turns pydantic's errors into one line each, with the nearest spelling of a wrong name."""

import reprlib
from collections.abc import Iterable
from difflib import get_close_matches

from pydantic import ValidationError

from xdapo.config.base import Section

# In an error's location, pydantic's names for the members of a union start with these.
_UNION_MEMBERS = ("constrained-", "literal[")


def unknown_name_message(what: str, name: str, known: Iterable[str]) -> str:
    """Returns the message for an unknown name, with the nearest known one or else all of them."""
    names = [candidate for candidate in known if candidate != "kind"]
    if close := get_close_matches(name, names, n=1):
        return f"unknown {what} {name!r}; did you mean {close[0]!r}?"
    return f"unknown {what} {name!r}; the choices are {', '.join(names)}"


def explain(error: ValidationError) -> str:
    """Returns one line for each fault in a config, which names the field."""
    section = next((c for c in _subclasses(Section) if c.__name__ == error.title), None)
    lines: list[str] = []
    for item in error.errors():
        location = [str(part) for part in item["loc"]]
        if item["type"] == "extra_forbidden" and section and len(location) == 1:
            message = unknown_name_message("field", location[0], section.model_fields)
            lines.append(f"{error.title}: {message}")
            continue
        message = item["msg"].removeprefix("Value error, ")
        # A number or a word, such as "auto", fails once as each. Both go in one line.
        if location and location[-1].startswith(_UNION_MEMBERS):
            member = location.pop()
            if member.startswith("literal[") and lines:
                words = member.removeprefix("literal[").removesuffix("]")
                lines[-1] += f" (it may also be {words})"
                continue
        if item["type"] not in ("value_error", "missing"):
            message += f", not {reprlib.repr(item['input'])}"
        if error.title != "Experiment":
            location.insert(0, error.title)
        lines.append(f"{'.'.join(location)}: {message}" if location else message)
    return "\n".join(lines)


def _subclasses(parent: type[Section]) -> list[type[Section]]:
    return [c for child in parent.__subclasses__() for c in (child, *_subclasses(child))]

"""Adds a section's fields to its class docstring.

Python discards the docstring under an attribute, so `help()` would not show it otherwise.
"""

import inspect
import textwrap

from pydantic import BaseModel
from pydantic.fields import FieldInfo

FIELDS_HEADING = "Fields:"


def docstring_with_fields(section: type[BaseModel]) -> str:
    """Returns the class's own docstring, followed by each field's default and description."""
    lines = [inspect.cleandoc(section.__doc__ or ""), "", FIELDS_HEADING]
    for name, field in settable_fields(section).items():
        if field.is_required():
            lines.append(f"    {name} (required)")
        else:
            lines.append(f"    {name} = {default_as_code(field)}")
        if field.description:
            lines.append(textwrap.indent(field.description, " " * 8))
    return "\n".join(lines).lstrip()


def settable_fields(section: type[BaseModel]) -> dict[str, FieldInfo]:
    """Returns the fields without `kind`, which the choice of the class already sets."""
    return {name: field for name, field in section.model_fields.items() if name != "kind"}


def default_as_code(field: FieldInfo) -> str:
    """Returns a field's default as a config would write it, such as `c.Sampler()` or `0.2`."""
    if field.default_factory is not None:
        return "..."
    if isinstance(field.default, BaseModel) and not field.default.model_fields_set:
        return f"c.{type(field.default).__name__}()"
    return repr(field.default)

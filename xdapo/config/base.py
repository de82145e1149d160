"""The base class of every config section, and the field types that sections share."""

import os
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from xdapo.config.docstrings import docstring_with_fields

Fraction = Annotated[float, Field(gt=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
MAX_SAMPLES = 16_384  # responses to one prompt
Text = Annotated[str, Field(min_length=1)]


def is_function(value: Any) -> bool:
    """Returns whether the value can be called and is not a class.

    A class is callable too, but one given in a section's place only lacks its parentheses.
    """
    return callable(value) and not isinstance(value, type)


class Section(BaseModel):
    """A frozen, validated part of a config. The docstring under each field describes it."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        hide_input_in_errors=True,  # the input may be all the rows of a data set
    )

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        super().__pydantic_init_subclass__(**kwargs)
        cls.__doc__ = docstring_with_fields(cls)

    def replace(self, **changes: Any) -> Self:
        """Returns a validated copy with some fields changed."""
        return type(self)(**{**dict(self), **changes})

    @model_validator(mode="before")
    @classmethod
    def _paths_are_text(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in fields.items()}

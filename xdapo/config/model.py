"""The config of the model that is trained."""

import re
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    PositiveFloat,
    PositiveInt,
    field_validator,
)

from xdapo.config.base import Section, Text
from xdapo.config.resuming import OnResume


class LoRA(Section):
    """Trains low-rank adapters on a frozen base model. docs/models.md#lora says more.

    A resume or a fork cannot turn it on or off, or change `rank`, `alpha` or `targets`.
    """

    rank: Annotated[PositiveInt, Field(le=8192)] = 16
    """The rank of each adapter, up to 8,192."""

    alpha: PositiveFloat = 32.0
    """Scales each adapter's output by `alpha / rank`."""

    targets: Annotated[tuple[Text, ...], Field(min_length=1)] | None = None
    """The names of the layers that get an adapter, such as `"q_proj"`. `None` is every linear layer
    but the head; in a mixture of experts, attention alone."""

    export: Annotated[Literal["merged", "adapter"], OnResume.FREE] = "merged"
    """What an export holds: a `"merged"` model, or `"adapter"`, a folder for peft that `MODEL_PATH`
    and `xdapo eval` take too."""

    @field_validator("targets", mode="before")
    @classmethod
    def _split_names(cls, value: Any) -> Any:
        return re.findall(r"\w+", value) if isinstance(value, str) else value


class Model(Section):
    """The model to train, and how it is loaded and computed.

    Of its `generation_config.json` only the stop ids are used, and the run prints them.
    """

    path: Text | None = None
    """A folder or a Hugging Face hub name. `None` leaves it to the variable `MODEL_PATH`."""

    revision: Text | None = None
    """The branch, tag or commit of a model on the hub. `None` is `main`. A run keeps the commit
    that this led to at its first launch."""

    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The dtype of compute: `"float32"`, `"bfloat16"`, or `"auto"`, which is bf16 on a GPU that has
    it. Master weights are always fp32."""

    trust_remote_code: Annotated[bool, OnResume.FREE] = False
    """Lets transformers run code that comes with the model."""

    config_overrides: dict[str, Any] = {}
    """Replaces values of the model's `config.json`. A dict is merged into the model's."""

    lora: LoRA | None = None
    """A `c.LoRA` trains adapters only. `None` trains all weights."""

    kernels: Annotated[Literal["auto", "fused", "plain"], OnResume.FREE] = "auto"
    """`"fused"` uses the fused kernels of docs/gpu.md#fused-kernels, `"plain"` only torch's own
    operations, and `"auto"` the fused ones on a GPU."""

    allow_fallback: Annotated[bool, OnResume.FREE] = False
    """Lets a GPU run go on one sequence at a time when the model unexpectedly fails the check at
    start-up (docs/gpu.md#checks-at-start-up)."""

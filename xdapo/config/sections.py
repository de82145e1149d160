"""The sections of an experiment. docs/config.md describes every field."""

import os
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

Share = Annotated[float, Field(gt=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    def replace(self, **changes: Any) -> Self:
        """A validated copy with some fields changed."""
        return type(self)(**{**dict(self), **changes})

    @model_validator(mode="before")
    @classmethod
    def _paths_are_text(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in fields.items()}


class Model(Section):
    path: Text | None = None  # None leaves it to MODEL_PATH
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"  # of compute; master weights are fp32
    trust_remote_code: bool = False
    config_overrides: dict[str, Any] = {}


class Data(Section):
    train: Text | None = None  # a file or "demo"; None leaves it to DATA_PATH
    eval: Text | None = None  # None holds a slice of `train` out
    holdout: PositiveInt = 256  # the most problems in that slice
    max_prompt_tokens: PositiveInt = 2048
    system: str | None = None
    template: str = "{problem}"
    chat_template: Text | None = "model"  # "model", a Jinja file, or None for plain text
    template_kwargs: dict[str, Any] = {}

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


class Resources(Section):
    nodes: PositiveInt = 1
    workers_per_node: PositiveInt = 1
    device: Literal["auto", "cpu", "cuda"] = "auto"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.nodes * self.workers_per_node > 1:
            raise ValueError(
                f"nodes={self.nodes} and workers_per_node={self.workers_per_node} ask for "
                "several devices, but this release trains on one"
            )
        return self


class Embedded(Section):
    kind: Literal["embedded"] = "embedded"
    max_requests: PositiveInt = 256
    memory_fraction: Share = 0.5  # of the device's free memory, for the KV cache
    stall_s: PositiveFloat = 900.0  # the longest that one forward pass may take


class Sampler(Section):
    prompts: PositiveInt = 8
    samples: Annotated[int, Field(ge=2)] = 8  # an advantage needs a sibling to compare with
    max_tokens: PositiveInt = 1024
    min_tokens: NonNegativeInt = 0
    temperature: PositiveFloat = 1.0
    top_p: Share = 1.0
    top_k: PositiveInt | None = None
    stop: tuple[Text | NonNegativeInt, ...] = ()  # strings and token ids, beside the model's own

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str | int) else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min_tokens >= self.max_tokens:
            raise ValueError(
                f"min_tokens ({self.min_tokens}) must be below max_tokens ({self.max_tokens})"
            )
        return self


class Colocated(Section):
    kind: Literal["colocated"] = "colocated"
    oversample: NonNegativeFloat = 0.2
    partial_rollouts: bool = True
    max_staleness: NonNegativeInt = 1
    tail_batch: PositiveInt | None = None


class Synchronous(Section):
    kind: Literal["synchronous"] = "synchronous"
    oversample: NonNegativeFloat = 0.0


class DynamicSampling(Section):
    kind: Literal["dynamic"] = "dynamic"
    metric: Text = "correct"  # or "reward", or the name of a reward part
    max_batches: PositiveInt = 30
    on_exhausted: Literal["stop", "train"] = "stop"


class JudgerSection(Section):
    after: Text | None = None
    cut_off: Literal["wrong", "judge"] = "wrong"
    max_error_rate: BelowOne = 0.1


class MathJudger(JudgerSection):
    kind: Literal["math"] = "math"
    extract: Literal["stated", "last_number"] = "stated"
    workers: PositiveInt = 2
    timeout_s: PositiveFloat = 5.0


class FunctionJudger(JudgerSection):
    kind: Literal["function"] = "function"
    function: Callable[..., Any]
    workers: PositiveInt = 16
    timeout_s: PositiveFloat = 60.0


class Overlong(Section):
    buffer_tokens: PositiveInt | None = None  # None: no penalty
    penalty: NonNegativeFloat = 1.0
    filter: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.buffer_tokens is None and not self.filter:
            raise ValueError("set buffer_tokens, filter=True or both; overlong=None turns it off")
        if self.buffer_tokens is None and self.penalty != 1.0:
            raise ValueError("penalty has no effect without buffer_tokens")
        return self


class PolicyLoss(Section):
    type: Literal["vanilla", "grpo"] = "vanilla"
    clip_low: BelowOne = 0.2
    clip_high: NonNegativeFloat = 0.28
    dual_clip: Annotated[float, Field(gt=1)] | None = 10.0
    tis_cap: Annotated[float, Field(ge=1)] | None = 2.0
    mode: Literal["chunk", "eager"] = "chunk"
    chunk_tokens: PositiveInt = 512


class Trainer(Section):
    lr: PositiveFloat = 1e-6
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup: NonNegativeInt | BelowOne = 0  # steps, or a share of the run
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.95)
    weight_decay: NonNegativeFloat = 0.1
    max_grad_norm: PositiveFloat | None = 1.0
    updates: PositiveInt = 1
    passes: PositiveInt = 1
    pack_tokens: PositiveInt = 32768
    activation_checkpointing: bool = True


class Evaluator(Section):
    every: PositiveInt | None = 5  # None: only at the start and the end
    at_start: bool = True


class Checkpoint(Section):
    export_every: PositiveInt | None = None

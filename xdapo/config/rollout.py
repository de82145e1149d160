"""The config of a step's rollouts: how they are sampled, filtered and penalised for length."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from xdapo.config.base import MAX_SAMPLES, Fraction, Section, Text
from xdapo.config.resuming import OnResume


class Sampler(Section):
    """How many responses a step trains on, and how they are sampled."""

    prompts: PositiveInt = 8
    """The prompts in a step's batch. Each gives one group of responses. With `samples` and
    `schedule.oversample`, it may come to at most 2,000,000 responses at once."""

    samples: Annotated[int, Field(ge=1, le=MAX_SAMPLES)] = 8
    """The responses to each prompt. Rewards need at least two to compare, and a `teacher` with no
    judger only one. The most is 16,384."""

    max_tokens: PositiveInt = 1024
    """The most tokens in a response, its stop token included."""

    min_tokens: NonNegativeInt = 0
    """How many tokens must come before a stop."""

    temperature: PositiveFloat = 1.0
    """The sampling temperature. The loss takes its log-probs at the same one."""

    top_p: Fraction = 1.0
    """Samples only from the likeliest tokens that together have this probability."""

    top_k: PositiveInt | None = None
    """Samples only from this many of the likeliest tokens. `None` is all of them."""

    stop: tuple[Text | NonNegativeInt, ...] = ()
    """Strings and token ids that end a response, beside the model's own stop ids."""

    @field_validator("stop", mode="before")
    @classmethod
    def _wrap_single_stop(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str | int) else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min_tokens >= self.max_tokens:
            raise ValueError(
                f"min_tokens ({self.min_tokens}) must be below max_tokens ({self.max_tokens})"
            )
        return self


class DynamicSampling(Section):
    """Leaves out groups whose responses all score alike, and draws others in their place.

    The rules are in docs/algorithm.md#dynamic-sampling.
    """

    kind: Literal["dynamic"] = "dynamic"
    """Names the kind, as in the override `filter=dynamic`. It is never set by hand."""

    metric: Text = "correct"
    """What must vary within a group: `"correct"`, `"reward"` (with the overlong penalty), or the
    name of a reward part. With a judger that gives only rewards, `"correct"` is `"reward"`."""

    keep: Callable[..., Any] | None = None
    """A function that decides instead of `metric`. It gets a group's verdicts, and says whether to
    train on the group (docs/extending.md#a-filter)."""

    rest: bool = False
    """Draws a problem less often while its groups keep being filtered, which saves generation from
    the second epoch on (docs/resting.md)."""

    max_batches: Annotated[PositiveInt, OnResume.FREE] = 30
    """A step gives up on filling its batch after this many batches' worth of groups."""

    on_exhausted: Literal["stop", "train"] = "stop"
    """What happens then: `"stop"` saves and stops, and `"train"` trains on the short batch, if it
    is not empty."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.keep and self.metric != "correct":
            raise ValueError("metric has no effect with keep")
        return self


class Overlong(Section):
    """DAPO's two treatments of long responses: a soft penalty, and a mask on those cut off."""

    buffer_tokens: Annotated[PositiveInt | None, OnResume.LEARNING] = None
    """The reward falls linearly over this many tokens before `sampler.max_tokens`. `None` is no
    penalty."""

    penalty: Annotated[NonNegativeFloat, OnResume.LEARNING] = 1.0
    """How far the reward has fallen at `sampler.max_tokens`."""

    filter: bool = False
    """Masks cut-off responses out of the loss."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.buffer_tokens is None and not self.filter:
            raise ValueError("set buffer_tokens, filter=True or both; overlong=None turns it off")
        if self.buffer_tokens is None and self.penalty != 1.0:
            raise ValueError("penalty has no effect without buffer_tokens")
        return self

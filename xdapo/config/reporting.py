"""The configs of evaluation and of the experiment trackers."""

from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, field_validator, model_validator

from xdapo.config.base import MAX_SAMPLES, Fraction, Section, Text
from xdapo.config.data import Sources, checked_sources

DEFAULT_SET = "default"


class EvalSampling(Section):
    """How an evaluation set's responses are sampled."""

    samples: Annotated[PositiveInt, Field(le=MAX_SAMPLES)] = 1
    """The responses to each problem, up to 16,384. More than one needs a temperature."""

    temperature: NonNegativeFloat = 0.0
    """The sampling temperature. 0 is greedy."""

    top_p: Fraction = 1.0
    """Samples only from the likeliest tokens that together have this probability."""

    top_k: PositiveInt | None = None
    """Samples only from this many of the likeliest tokens. `None` is all of them."""

    max_tokens: PositiveInt | None = None
    """The most tokens in a response. `None` is `sampler.max_tokens`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.temperature and (self.samples > 1 or self.top_p < 1 or self.top_k):
            raise ValueError("samples, top_p and top_k need a temperature: at 0 it is greedy")
        return self


class EvalSet(EvalSampling):
    """One named evaluation set, with its own data and sampling."""

    data: Sources | None = None
    """The set's sources (docs/data.md#sources). `None` is `data.eval`, or else the held-out
    slice."""

    @field_validator("data", mode="before")
    @classmethod
    def _check_sources(cls, value: Any) -> Any:
        return checked_sources(value, takes_weights=False)


class Evaluator(EvalSampling):
    """When and on what a run evaluates. docs/evaluation.md has the figures that it reports.

    Its own `samples`, `temperature`, `top_p`, `top_k` and `max_tokens` are for the default set
    alone: each of `sets` has its own.
    """

    every: PositiveInt | None = 5
    """The steps between evaluations. With `None` there are only those at the start and the end."""

    at_start: bool = True
    """Evaluates before the first step."""

    sets: dict[Annotated[str, Field(pattern=r"^\w[\w+@-]*$")], EvalSet] = {}
    """`c.EvalSet`s by name. They take the place of the held-out slice, but not of `data.eval`."""

    metrics: Callable[..., Any] | None = None
    """A sync or async function for figures of your own. It gets one set's samples, and returns a
    number, or numbers by name."""

    @field_validator("sets")
    @classmethod
    def _check_set_names(cls, sets: dict[str, EvalSet]) -> dict[str, EvalSet]:
        if taken := sets.keys() & {DEFAULT_SET, "custom"}:
            raise ValueError(f"a set cannot be named {min(taken)}")
        return sets

    @property
    def default_set(self) -> EvalSet:
        """The set of `data.eval` or the held-out slice, with this section's own sampling."""
        return EvalSet(**{name: getattr(self, name) for name in EvalSampling.model_fields})


class Trackers(Section):
    """The experiment trackers that get the metrics too (docs/dashboard.md#trackers)."""

    tensorboard: bool = False
    """Writes to `tensorboard/` in the run folder. It needs `pip install "xdapo[tensorboard]"`."""

    wandb: Text | None = None
    """The name of a Weights & Biases project. It needs `xdapo[wandb]`, and reads the usual
    `WANDB_*` variables. A resume continues the same W&B run."""

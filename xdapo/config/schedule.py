"""The configs of the three ways in which generation and training share the devices."""

from typing import Annotated, Literal

from pydantic import (
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
)

from xdapo.config.base import Section
from xdapo.config.resuming import OnResume


class Colocated(Section):
    """Generation and training take turns on the same devices, and rollouts may span steps.

    The rules are in docs/algorithm.md#scheduling.
    """

    kind: Literal["colocated"] = "colocated"
    """Names the kind, as in the override `schedule=colocated`. It is never set by hand."""

    oversample: NonNegativeFloat = 0.2
    """Aims for this fraction more groups than a batch needs."""

    partial_rollouts: bool = True
    """Interrupts unfinished responses when a batch is ready, and continues them after the step.
    `False` waits for them."""

    max_staleness: NonNegativeInt = 1
    """The most steps between a token's generation and its training."""

    tail_batch: PositiveInt | None = None
    """Pools this many slow groups for a step of their own, instead of waiting for them."""


class Synchronous(Section):
    """Each step generates a whole batch and then trains on it, so no token is stale."""

    kind: Literal["synchronous"] = "synchronous"
    """Names the kind, as in the override `schedule=synchronous`. It is never set by hand."""

    oversample: NonNegativeFloat = 0.0
    """Aims for this fraction more groups than a batch needs."""


class Disaggregated(Section):
    """Some devices train while the others generate.

    The rules are in docs/algorithm.md#scheduling.
    """

    kind: Literal["disaggregated"] = "disaggregated"
    """Names the kind, as in the override `schedule=disaggregated`. It is never set by hand."""

    oversample: NonNegativeFloat = 1.0
    """Aims for this fraction more groups than a batch needs."""

    max_staleness: NonNegativeInt = 1
    """The most steps between a token's generation and its training."""

    trainers: Annotated[PositiveInt | None, OnResume.FREE] = None
    """How many devices train. `None` is about a third, or more if memory needs it
    (docs/memory.md#settings-that-follow-from-memory)."""

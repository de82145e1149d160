"""The config of the optimizer, and of how the trainer uses memory and devices."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from xdapo.config.base import BelowOne, Section
from xdapo.config.resuming import OnResume


class Trainer(Section):
    """The AdamW optimizer, and how the trainer uses memory and devices."""

    lr: Annotated[PositiveFloat, OnResume.LEARNING] = 1e-6
    """The learning rate, after the warm-up and before any decay."""

    lr_schedule: Annotated[Literal["constant", "linear", "cosine"], OnResume.LEARNING] = "constant"
    """`"constant"`, or `"linear"` or `"cosine"` towards 0. The rate changes once a step; with
    `epochs` it follows an estimate of the step count."""

    warmup: Annotated[NonNegativeInt | BelowOne, OnResume.LEARNING] = 0
    """The steps over which the learning rate rises, or a fraction of the run if below 1."""

    betas: tuple[BelowOne, BelowOne] = (0.9, 0.95)
    """AdamW's betas."""

    weight_decay: NonNegativeFloat = 0.1
    """AdamW's weight decay, on all trained weights."""

    max_grad_norm: PositiveFloat | None = 1.0
    """The gradient is clipped to this norm. `None` leaves it unclipped."""

    updates: Annotated[PositiveInt, OnResume.LEARNING] = 1
    """The optimizer updates (mini-batches) that a step's batch is split into."""

    passes: Annotated[PositiveInt, Field(le=1000)] = 1
    """How many times a step goes through those updates, as with PPO epochs. The most is 1,000."""

    pack_tokens: Annotated[PositiveInt, OnResume.FREE] = 32768
    """The most tokens in one forward pass, which is one packed microbatch."""

    activation_checkpointing: Annotated[bool, OnResume.FREE] = True
    """Computes layers again in the backward pass, to save memory."""

    checkpointed_layers: Annotated[NonNegativeInt | None, OnResume.FREE] = None
    """How many layers are computed again. `None` is, on a GPU, as few as memory allows
    (docs/memory.md)."""

    sequence_parallel: Annotated[PositiveInt, OnResume.FREE] = 1
    """The ranks that share each pack. It must divide the ranks that train and the model's attention
    heads."""

    offload: Annotated[bool, OnResume.FREE] = False
    """Keeps master weights, gradients and the optimizer in host memory. It needs a GPU."""

    offload_optimizer: Annotated[bool | None, OnResume.FREE] = None
    """Keeps Adam's moments in pinned host memory, and streams them through each update. `None` does
    so where memory needs it (docs/memory.md)."""

    compile: Annotated[bool, OnResume.FREE] = False
    """Applies `torch.compile` to the norms and feed-forward blocks."""

    routing_replay: bool = False
    """Trains a mixture of experts with the experts that the engine chose
    (docs/models.md#routing-replay)."""

    profile_step: Annotated[PositiveInt | None, OnResume.FREE] = None
    """Writes a trace of this step's training (docs/gpu.md#profiling)."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.routing_replay and self.compile:
            raise ValueError("routing_replay cannot steer a router that compile has traced")
        if self.checkpointed_layers is not None and not self.activation_checkpointing:
            raise ValueError("checkpointed_layers has no effect without activation_checkpointing")
        if self.offload and self.offload_optimizer is not None:
            raise ValueError("offload_optimizer has no effect with offload, which includes it")
        return self

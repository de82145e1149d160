"""The policy loss, as a pure function of per-token values. It never sees packs or chunks."""

from dataclasses import dataclass

import torch
from torch import Tensor

from xdapo.config import PolicyLoss

_MAX_LOG_RATIO = 20.0


@dataclass(frozen=True)
class LossInputs:
    """One value for each unmasked token of some whole responses."""

    new: Tensor  # log-probs under the weights being trained
    old: Tensor  # the trainer's, before the step's first update
    engine: Tensor  # recorded at sampling
    advantages: Tensor
    shares: Tensor  # each token's weight in its update's mean


@dataclass(frozen=True)
class LossOutput:
    loss: Tensor  # these tokens' part of the update's loss
    clipped: Tensor  # bool per token: a clip removed its gradient
    capped: Tensor  # bool per token: its importance weight was truncated


def token_shares(config: PolicyLoss, lengths: list[int]) -> list[float]:
    """The weight of one token of each response, given all the unmasked lengths of an update."""
    if config.type == "grpo":
        return [1 / (len(lengths) * length) for length in lengths]
    return [1 / sum(lengths)] * len(lengths)


def policy_loss(config: PolicyLoss, inputs: LossInputs) -> LossOutput:
    advantages = inputs.advantages
    ratio = _ratio(inputs.new, inputs.old)
    unclipped = -advantages * ratio
    loss = torch.maximum(
        unclipped, -advantages * ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
    )
    if config.dual_clip is not None:
        loss = torch.where(advantages < 0, loss.minimum(-config.dual_clip * advantages), loss)
    clipped = loss != unclipped

    capped = torch.zeros_like(clipped)
    if config.tis_cap is not None:
        importance = _ratio(inputs.old, inputs.engine).detach()
        capped = importance > config.tis_cap
        loss = loss * importance.clamp(max=config.tis_cap)
    return LossOutput((loss * inputs.shares).sum(), clipped, capped)


def _ratio(logprobs: Tensor, base: Tensor) -> Tensor:
    return (logprobs - base).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()

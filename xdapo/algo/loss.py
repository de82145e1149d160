"""The losses, as pure functions of whole responses' per-token values. They never see chunks."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from xdapo.config import PolicyLoss
from xdapo.errors import InputError

_MAX_LOG_RATIO = 20.0
_MAX_KL = 10.0


@dataclass(frozen=True)
class LossInputs:
    """One value for each unmasked token of some whole responses."""

    new: Tensor  # log-probs under the weights being trained
    old: Tensor  # the trainer's before the step's first update, or else the engine's
    engine: Tensor  # recorded at sampling
    advantages: Tensor
    shares: Tensor  # each token's weight in its update's mean
    lengths: list[int]  # how many of the tokens each response has
    entropy: Tensor
    reference: Tensor | None = None  # log-probs, if there is a KL term
    value_errors: Tensor | None = None  # the critic's values less the returns


@dataclass(frozen=True)
class LossOutput:
    loss: Tensor  # these tokens' part of the update's loss
    clipped: Tensor  # bool per token: a clip changed it
    capped: Tensor  # bool per token: its importance weight was truncated or masked
    terms: dict[str, Tensor]  # per token, before their coefficients


def token_shares(config: PolicyLoss, lengths: list[int], max_tokens: int) -> list[float]:
    """The weight of one token of each response, given all the unmasked lengths of an update."""
    if config.type in ("grpo", "gspo"):
        return [1 / (len(lengths) * length) for length in lengths]
    total = len(lengths) * max_tokens if config.type == "dr_grpo" else sum(lengths)
    return [1 / total] * len(lengths)


def policy_loss(config: PolicyLoss, inputs: LossInputs) -> LossOutput:
    if callable(config.type):
        loss = _users(config.type, inputs)
        clipped = torch.zeros_like(loss, dtype=torch.bool)
    else:
        loss, clipped = (_cispo if config.type == "cispo" else _clipped)(config, inputs)
    weights, capped = _importance(config, inputs)
    loss = loss * weights
    terms = {}
    if inputs.reference is not None:
        terms["kl"] = kl_estimate(config.kl_estimator, inputs.new - inputs.reference)
        loss = loss + config.kl_coef * terms["kl"]
    if config.entropy_coef:
        loss = loss - config.entropy_coef * inputs.entropy
    if config.critic and inputs.value_errors is not None:
        terms["value_loss"] = inputs.value_errors.square()
        loss = loss + config.critic.coef * terms["value_loss"]
    return LossOutput((loss * inputs.shares).sum(), clipped, capped, terms)


def _clipped(config: PolicyLoss, inputs: LossInputs) -> tuple[Tensor, Tensor]:
    advantages, log_ratio = inputs.advantages, inputs.new - inputs.old
    if config.type == "gspo":
        log_ratio = _over_responses(torch.mean, log_ratio, inputs.lengths)
    ratio = _exp(log_ratio)
    unclipped = -advantages * ratio
    loss = torch.maximum(
        unclipped, -advantages * ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
    )
    if config.dual_clip is not None:
        loss = torch.where(advantages < 0, loss.minimum(-config.dual_clip * advantages), loss)
    return loss, loss != unclipped


def _cispo(config: PolicyLoss, inputs: LossInputs) -> tuple[Tensor, Tensor]:
    ratio = _exp(inputs.new.detach() - inputs.old)
    bounded = ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
    return -bounded * inputs.advantages * inputs.new, bounded != ratio


def _users(function: Callable[..., Tensor], inputs: LossInputs) -> Tensor:
    losses = []
    columns = (x.split(inputs.lengths) for x in (inputs.new, inputs.old, inputs.advantages))
    for new, old, advantages in zip(*columns, strict=True):
        losses.append(loss := function(new, old, advantages))
        if not (isinstance(loss, Tensor) and loss.shape == new.shape and loss.requires_grad):
            raise InputError(
                f"loss.type must give a loss for each of a response's {len(new)} tokens, as a "
                f"tensor that depends on `new`, not {loss!r:.80}"
            )
    return torch.cat(losses)


def _importance(config: PolicyLoss, inputs: LossInputs) -> tuple[Tensor | float, Tensor]:
    """What corrects for stale or quantized rollouts, and where it was over the cap."""
    if config.tis_cap is None:
        return 1.0, torch.zeros_like(inputs.old, dtype=torch.bool)
    log_ratio = inputs.old - inputs.engine
    if config.tis_level == "sequence":
        log_ratio = _over_responses(torch.sum, log_ratio, inputs.lengths)
    weights = _exp(log_ratio)
    capped = weights > config.tis_cap
    return weights.masked_fill(capped, 0 if config.tis_mode == "mask" else config.tis_cap), capped


def kl_estimate(estimator: str, log_ratio: Tensor) -> Tensor:
    """`log_ratio` is the policy's log-prob less the reference's."""
    if estimator == "abs":
        return log_ratio.abs()
    if estimator == "k3":
        reverse = (-log_ratio).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
        return (reverse.expm1() - reverse).clamp(-_MAX_KL, _MAX_KL)
    k2 = log_ratio.square() / 2
    # k1's own gradient is zero in expectation, so it takes k2's.
    return k2 if estimator == "k2" else log_ratio.detach() + (k2 - k2.detach())


def _over_responses(reduce: Callable[[Tensor], Tensor], x: Tensor, lengths: list[int]) -> Tensor:
    """Each token gets its whole response's value."""
    return torch.cat([reduce(part).expand(len(part)) for part in x.split(lengths)])


def _exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()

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
    """Holds what a loss reads of some whole responses, which are laid end to end.

    Every tensor is [tokens], and leaves out the masked tokens.
    """

    logprobs: Tensor  # under the weights being trained
    old_logprobs: Tensor  # the trainer's before the step's first update, or else the rollout's
    rollout_logprobs: Tensor  # recorded by the engine at sampling
    advantages: Tensor
    loss_weights: Tensor  # each token's weight in its update's mean
    lengths: list[int]  # how many of the tokens each response has
    entropy: Tensor
    ref_logprobs: Tensor | None = None  # the reference model's, if there is a KL term
    value_errors: Tensor | None = None  # the critic's values less the returns
    has_token_advantages: bool = False  # whether a term such as a teacher's was added to them


@dataclass(frozen=True)
class LossOutput:
    """Holds the loss of some responses, and the per-token values that the metrics report."""

    loss: Tensor  # a scalar: these tokens' part of the update's loss
    clipped: Tensor  # [tokens] of bool: a clip changed the token's loss
    capped: Tensor  # [tokens] of bool: its importance weight was truncated or masked
    terms: dict[str, Tensor]  # [tokens] each: the KLs and the value loss, before coefficients


def token_loss_weights(config: PolicyLoss, lengths: list[int], max_tokens: int) -> list[float]:
    """Returns, for each response, the weight of one of its tokens in the update's loss.

    `lengths` are the unmasked lengths of the whole update. So the losses of its packs only have to
    be summed, and the gradient does not depend on how they are spread over packs and ranks.
    """
    if config.type in ("grpo", "gspo"):
        return [1 / (len(lengths) * length) for length in lengths]
    total = len(lengths) * max_tokens if config.type == "dr_grpo" else sum(lengths)
    return [1 / total] * len(lengths)


def policy_loss(config: PolicyLoss, inputs: LossInputs) -> LossOutput:
    """Returns the importance-weighted policy loss, plus the KL, entropy and value terms."""
    if callable(config.type):
        loss = _custom_loss(config.type, inputs)
        clipped = torch.zeros_like(loss, dtype=torch.bool)
    elif config.type == "cispo":
        loss, clipped = _cispo_loss(config, inputs)
    else:
        loss, clipped = _ppo_clip_loss(config, inputs)
    weights, capped = _importance_weights(config, inputs)
    loss = loss * weights
    terms = {}
    if inputs.ref_logprobs is not None:
        terms["kl"] = kl_estimate(config.kl_estimator, inputs.logprobs - inputs.ref_logprobs)
        loss = loss + config.kl_coef * terms["kl"]
    if config.entropy_coef:
        loss = loss - config.entropy_coef * inputs.entropy
    if config.critic and inputs.value_errors is not None:
        terms["value_loss"] = inputs.value_errors.square()
        loss = loss + config.critic.coef * terms["value_loss"]
    return LossOutput((loss * inputs.loss_weights).sum(), clipped, capped, terms)


def _ppo_clip_loss(config: PolicyLoss, inputs: LossInputs) -> tuple[Tensor, Tensor]:
    """Returns PPO's clipped loss for each token, and whether a clip changed it."""
    advantages, log_ratio = inputs.advantages, inputs.logprobs - inputs.old_logprobs
    if config.type == "gspo":
        mean = _reduce_per_response(torch.mean, log_ratio, inputs.lengths)
        # GSPO-token keeps the response's ratio, but gives each token a gradient of its own.
        by_token = mean.detach() + (log_ratio - log_ratio.detach())
        log_ratio = by_token if inputs.has_token_advantages else mean
    ratio = _clamped_exp(log_ratio)
    unclipped = -advantages * ratio
    loss = torch.maximum(
        unclipped, -advantages * ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
    )
    if config.dual_clip is not None:
        loss = torch.where(advantages < 0, loss.minimum(-config.dual_clip * advantages), loss)
    return loss, loss != unclipped


def _cispo_loss(config: PolicyLoss, inputs: LossInputs) -> tuple[Tensor, Tensor]:
    """Returns CISPO's loss for each token, and whether its ratio was clipped."""
    ratio = _clamped_exp(inputs.logprobs.detach() - inputs.old_logprobs)
    bounded = ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
    return -bounded * inputs.advantages * inputs.logprobs, bounded != ratio


def _custom_loss(function: Callable[..., Tensor], inputs: LossInputs) -> Tensor:
    """Calls a user's `f(new, old, advantages)` on each response, and joins the tokens' losses."""
    losses = []
    for logprobs, old_logprobs, advantages in zip(
        inputs.logprobs.split(inputs.lengths),
        inputs.old_logprobs.split(inputs.lengths),
        inputs.advantages.split(inputs.lengths),
        strict=True,
    ):
        loss = function(logprobs, old_logprobs, advantages)
        if not (isinstance(loss, Tensor) and loss.shape == logprobs.shape and loss.requires_grad):
            raise InputError(
                f"loss.type must give a loss for each of a response's {len(logprobs)} tokens, as a "
                f"tensor that depends on `new`, not {loss!r:.80}"
            )
        losses.append(loss)
    return torch.cat(losses)


def _importance_weights(config: PolicyLoss, inputs: LossInputs) -> tuple[Tensor | float, Tensor]:
    """Returns the weights of truncated importance sampling, and which were over the cap.

    They correct for rollouts that were sampled with stale or quantized weights.
    """
    if config.tis_cap is None:
        return 1.0, torch.zeros_like(inputs.old_logprobs, dtype=torch.bool)
    log_ratio = inputs.old_logprobs - inputs.rollout_logprobs
    if config.tis_level == "sequence":
        log_ratio = _reduce_per_response(torch.sum, log_ratio, inputs.lengths)
    weights = _clamped_exp(log_ratio)
    capped = weights > config.tis_cap
    return weights.masked_fill(capped, 0 if config.tis_mode == "mask" else config.tis_cap), capped


def kl_estimate(estimator: str, log_ratio: Tensor) -> Tensor:
    """Returns each token's estimate of the KL, from the policy's log-prob less the reference's."""
    if estimator == "abs":
        return log_ratio.abs()
    if estimator == "k3":
        reverse = (-log_ratio).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
        return (reverse.expm1() - reverse).clamp(-_MAX_KL, _MAX_KL)
    k2 = log_ratio.square() / 2
    if estimator == "k2":
        return k2
    # k1's own gradient is zero in expectation, so it takes k2's.
    return log_ratio.detach() + (k2 - k2.detach())


def _reduce_per_response(
    reduce: Callable[[Tensor], Tensor], values: Tensor, lengths: list[int]
) -> Tensor:
    """Reduces each response's values to one, and gives that to each of its tokens."""
    return torch.cat([reduce(part).expand(len(part)) for part in values.split(lengths)])


def _clamped_exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()

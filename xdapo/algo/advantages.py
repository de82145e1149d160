"""Turns rewards into advantages: against the group, against the batch, or against a critic."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xdapo.config import Critic, PolicyLoss
from xdapo.types import Group, GroupAdvantages


def compute_advantages(groups: list[Group], loss: PolicyLoss) -> list[GroupAdvantages]:
    """Returns each group with the advantage of each of its responses."""
    rewards = [[verdict.reward for _, verdict in group.verdicts()] for group in groups]
    pairs = zip(groups, _response_advantages(loss, rewards), strict=True)
    return [GroupAdvantages(group, advantages) for group, advantages in pairs]


def _response_advantages(config: PolicyLoss, by_group: list[list[float]]) -> list[list[float]]:
    """Returns the advantage of each reward of each group.

    With a critic it returns the rewards themselves. The trainer turns them into advantages with
    `gae`, since that needs the model's values.
    """
    if config.critic:
        return by_group
    if config.advantage != "batch":
        return [group_advantages(rewards, config.advantage).tolist() for rewards in by_group]
    all_rewards = [reward for rewards in by_group for reward in rewards]
    advantages = iter(group_advantages(all_rewards).tolist())
    return [[next(advantages) for _ in rewards] for rewards in by_group]


def group_advantages(rewards: list[float], estimator: str = "group") -> NDArray[np.float64]:
    """Returns the rewards less their mean, scaled as the estimator (`loss.advantage`) says."""
    values, count = np.array(rewards, np.float64), len(rewards)
    if (values == values[0]).all():  # equal floats can still have a nonzero deviation
        return np.zeros_like(values)
    centred: NDArray[np.float64] = values - values.mean()
    if estimator == "centred":  # Dr. GRPO
        return centred
    if estimator == "rloo":  # the same as each reward less the mean of the others
        return centred / ((count - 1) / count)
    return centred / float(values.std(ddof=1) + 1e-6)  # GRPO and DAPO


def gae(config: Critic, values: Tensor, rewards: Tensor, lengths: list[int]) -> Tensor:
    """Returns each token's generalised advantage estimate, for responses laid end to end.

    `values` and `rewards` are [tokens]. `rewards` repeats each response's reward for all of its
    tokens, but it is paid only at the last.
    """
    tokens_left = torch.cat([torch.arange(n - 1, -1, -1) for n in lengths]).to(values.device)
    # These start as the TD errors. Each round doubles the tokens that their discounted sum covers.
    advantages = torch.where(tokens_left == 0, rewards, config.gamma * values.roll(-1)) - values
    span = 1
    while span < max(lengths):
        later = torch.where(tokens_left >= span, advantages.roll(-span), 0)
        advantages = advantages + (config.gamma * config.lam) ** span * later
        span *= 2
    return advantages

"""From rewards to advantages: against siblings, against the batch, or against a critic."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xdapo.config import Critic, PolicyLoss
from xdapo.types import Batch, Group


def compute_advantages(groups: list[Group], loss: PolicyLoss, updates: int, lr: float) -> Batch:
    """Computes each response's advantage, and splits the groups among a step's updates."""
    rewards = [[verdict.reward for _, verdict in group.verdicts()] for group in groups]
    scored = list(zip(groups, response_scores(loss, rewards), strict=True))
    parts = np.array_split(np.arange(len(groups)), min(updates, len(groups)))
    return Batch([[scored[index] for index in part] for part in parts], lr)


def response_scores(config: PolicyLoss, groups: list[list[float]]) -> list[list[float]]:
    """Each reward's advantage. A critic needs the model for that, so it gets the rewards."""
    if config.critic:
        return groups
    if config.advantage != "batch":
        return [advantages(rewards, config.advantage).tolist() for rewards in groups]
    scores = iter(advantages([reward for rewards in groups for reward in rewards]).tolist())
    return [[next(scores) for _ in rewards] for rewards in groups]


def advantages(rewards: list[float], kind: str = "group") -> NDArray[np.float64]:
    values, count = np.array(rewards, np.float64), len(rewards)
    if (values == values[0]).all():  # equal floats can still have a nonzero deviation
        return np.zeros_like(values)
    divisors = {"group": values.std(ddof=1) + 1e-6, "centred": 1.0, "rloo": (count - 1) / count}
    scaled: NDArray[np.float64] = (values - values.mean()) / divisors[kind]
    return scaled


def gae(config: Critic, values: Tensor, rewards: Tensor, lengths: list[int]) -> Tensor:
    """Per token. `rewards` repeats each response's reward, which is paid at its last token."""
    left = torch.cat([torch.arange(n - 1, -1, -1) for n in lengths]).to(values.device)
    total = torch.where(left == 0, rewards, config.gamma * values.roll(-1)) - values
    reach = 1
    while reach < max(lengths):  # each round doubles the tokens that a sum covers
        later = torch.where(left >= reach, total.roll(-reach), 0)
        total = total + (config.gamma * config.lam) ** reach * later
        reach *= 2
    return total

"""From judged groups to what each optimizer update trains on."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from xdapo.config import PolicyLoss
from xdapo.rollout import Finish, Group, Ids, Rollout
from xdapo.train.loss import token_shares


@dataclass(frozen=True, eq=False)
class Sample:
    """A response that has a gradient, with all that a rank needs to train on it."""

    group: int
    prompt: Ids
    rollout: Rollout
    advantage: float
    share: float  # each of its unmasked tokens' weight in the update's mean

    @property
    def inputs(self) -> Ids:
        """The last token is only predicted, never read."""
        return np.concatenate([self.prompt, self.rollout.ids[:-1]])


@dataclass(frozen=True)
class Update:
    samples: list[Sample]
    tokens: int  # unmasked, including those left out of `samples` for a zero advantage


def advantages(rewards: list[float]) -> NDArray[np.float64]:
    values = np.array(rewards, np.float64)
    if (values == values[0]).all():  # equal floats can still have a nonzero deviation
        return np.zeros_like(values)
    normalised: NDArray[np.float64] = (values - values.mean()) / (values.std(ddof=1) + 1e-6)
    return normalised


def plan_updates(
    groups: list[Group], updates: int, loss: PolicyLoss, mask_cut_off: bool
) -> list[Update]:
    parts = np.array_split(np.arange(len(groups)), min(updates, len(groups)))
    return [_plan([groups[index] for index in part], loss, mask_cut_off) for part in parts]


def _plan(groups: list[Group], loss: PolicyLoss, mask_cut_off: bool) -> Update:
    responses = []
    for group in groups:
        judged = group.verdicts()
        scores = advantages([verdict.reward for _, verdict in judged])
        for (rollout, _), advantage in zip(judged, scores.tolist(), strict=True):
            if rollout.mask.any() and not (mask_cut_off and rollout.finish is Finish.LENGTH):
                responses.append((group.number, group.problem.prompt, rollout, advantage))
    if not responses:
        return Update([], 0)
    lengths = [int(rollout.mask.sum()) for _, _, rollout, _ in responses]
    shares = token_shares(loss, lengths)
    samples = [Sample(*item, share) for item, share in zip(responses, shares, strict=True)]
    return Update([sample for sample in samples if sample.advantage], sum(lengths))

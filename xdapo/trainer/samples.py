"""From judged groups to what each optimizer update trains on."""

from dataclasses import dataclass
from functools import cached_property
from zlib import crc32

import numpy as np

from xdapo.algo.loss import token_shares
from xdapo.config import Experiment
from xdapo.types import Finish, Ids, Rollout, Scored


@dataclass(frozen=True, eq=False)
class Sample:
    """A response that has a gradient, with all that a rank needs to train on it."""

    group: int
    prompt: Ids
    rollout: Rollout
    advantage: float  # under a critic, the reward
    loss_weight: float  # each of its unmasked tokens' weight in the update's mean

    @property
    def inputs(self) -> Ids:
        """The last token is only predicted, never read."""
        return np.concatenate([self.prompt, self.rollout.ids[:-1]])

    @cached_property
    def prompt_key(self) -> tuple[int, int]:
        """Equal for the responses that can share their prompt in a pack."""
        routes = self.rollout.routes
        return self.group, 0 if routes is None else crc32(routes[: len(self.prompt)].tobytes())


@dataclass(frozen=True)
class Update:
    samples: list[Sample]
    tokens: int  # unmasked, including those left out of `samples` for a zero advantage


def plan_update(groups: list[Scored], experiment: Experiment) -> Update:
    loss, mask_cut_off = experiment.loss, experiment.overlong and experiment.overlong.filter
    responses = []
    for group, scores in groups:
        for (rollout, _), advantage in zip(group.verdicts(), scores, strict=True):
            if rollout.mask.any() and not (mask_cut_off and rollout.finish is Finish.LENGTH):
                responses.append((group.number, group.problem.prompt, rollout, advantage))
    if not responses:
        return Update([], 0)
    lengths = [int(rollout.mask.sum()) for _, _, rollout, _ in responses]
    shares = token_shares(loss, lengths, experiment.sampler.max_tokens)
    samples = [
        Sample(*item, loss_weight) for item, loss_weight in zip(responses, shares, strict=True)
    ]
    return Update([s for s in samples if s.advantage or loss.needs_every_response], sum(lengths))

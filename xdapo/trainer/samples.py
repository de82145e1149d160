"""Turns judged groups into the samples that one optimizer update trains on."""

from dataclasses import dataclass
from functools import cached_property
from zlib import crc32

import numpy as np

from xdapo.algo.loss import token_loss_weights
from xdapo.config import Experiment
from xdapo.types import FinishReason, GroupAdvantages, Ids, TokenSequence


@dataclass(frozen=True, eq=False)
class Sample:
    """A sample is a sequence that has a gradient, with all that a rank needs to train on it."""

    group: int  # its group's number
    prompt: Ids
    rollout: TokenSequence  # a rollout, or one of an agent's several sequences
    advantage: float  # under a critic, the reward
    loss_weight: float  # each of its unmasked tokens' weight in the update's mean

    @property
    def inputs(self) -> Ids:
        """Returns the prompt and the response, without the last token, which is only predicted."""
        return np.concatenate([self.prompt, self.rollout.ids[:-1]])

    @cached_property
    def prompt_key(self) -> tuple[int, int]:
        """Returns a key that is equal for the samples that can share their prompt in a pack.

        Under routing replay, their prompts must also have gone through the same experts.
        """
        key = crc32(self.prompt.tobytes()) if self.rollout.own_prompt else 0
        if (routes := self.rollout.routes) is not None:
            key = crc32(routes[: len(self.prompt)].tobytes(), key)
        return self.group, key


@dataclass(frozen=True)
class Update:
    """Holds the mini-batch of one optimizer update, before it is split into packs."""

    samples: list[Sample]
    tokens: int  # unmasked, including those left out of `samples` for a zero advantage


def plan_update(groups: list[GroupAdvantages], experiment: Experiment) -> Update:
    """Chooses the responses that an update trains on, and gives each its loss weight.

    A response with a zero advantage counts in the weights, but is left out of the samples unless
    another term of the loss needs it. An agent's sequences count together as one response.
    """
    loss, overlong = experiment.loss, experiment.overlong
    masks_truncated = overlong is not None and overlong.filter
    responses = []
    for group, advantages in groups:
        for (rollout, _), advantage in zip(group.verdicts(), advantages, strict=True):
            if masks_truncated and rollout.finish is FinishReason.LENGTH:
                continue
            if sequences := [sequence for sequence in rollout.sequences if sequence.mask.any()]:
                responses.append((group, sequences, advantage))
    if not responses:
        return Update(samples=[], tokens=0)
    lengths = [sum(int(s.mask.sum()) for s in sequences) for _, sequences, _ in responses]
    weights = token_loss_weights(loss, lengths, experiment.sampler.max_tokens)
    samples = [
        Sample(group.number, sequence.prompt(group.problem).ids, sequence, advantage, weight)
        for (group, sequences, advantage), weight in zip(responses, weights, strict=True)
        if advantage or experiment.trains_every_response
        for sequence in sequences
    ]
    return Update(samples, tokens=sum(lengths))

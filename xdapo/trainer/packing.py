"""Fills packs: flat rows of whole responses, with each group's prompt once and no padding."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from xdapo.trainer.samples import Sample


@dataclass(eq=False)
class Pack:
    """A pack is one microbatch: the samples of one forward and backward pass."""

    samples: list[Sample] = field(default_factory=list)
    tokens: int = 0  # in its row, at most: responses that start alike take fewer
    work: float = 0.0  # its estimated compute, where a token without attention counts 1

    def per_token(self, value: Callable[[Sample], ArrayLike]) -> NDArray[Any]:
        """Returns one entry for each unmasked response token, sample after sample.

        `value` gives either a scalar for a sample, or an array with an entry for each token.
        """
        parts = []
        for sample in self.samples:
            mask = sample.rollout.mask
            parts.append(np.broadcast_to(value(sample), mask.shape)[mask])
        return np.concatenate(parts)


def fill_packs(
    samples: list[Sample],
    pack_tokens: int,
    hidden_size: float = math.inf,
    max_work: float = math.inf,
) -> list[Pack]:
    """Puts each sample in the first pack that has room, preferring one that has its prompt.

    It takes a group at a time, longest response first. A sample that fits nowhere opens a new
    pack, even if it is over the limits.
    """
    packs: list[Pack] = []
    # Each pack's figures again, as arrays, so that the search for room is not a Python loop.
    tokens, work = np.zeros((2, len(samples)))
    in_order = sorted(samples, key=lambda s: (s.prompt_key, -len(s.rollout.ids)))
    for _, siblings in groupby(in_order, key=lambda sample: sample.prompt_key):
        with_prompt: list[int] = []  # the indices of the packs that have these siblings' prompt
        for sample in siblings:
            added_tokens, added_work = _cost(sample, hidden_size, has_prompt=True)
            fitting = (n for n in with_prompt if packs[n].tokens + added_tokens <= pack_tokens)
            index = next((n for n in fitting if packs[n].work + added_work <= max_work), None)
            if index is None:
                added_tokens, added_work = _cost(sample, hidden_size, has_prompt=False)
                has_room = tokens[: len(packs)] <= pack_tokens - added_tokens
                has_room &= work[: len(packs)] <= max_work - added_work
                if has_room.any():
                    index = int(has_room.argmax())
                else:
                    index = len(packs)
                    packs.append(Pack())
                with_prompt.append(index)
            pack = packs[index]
            pack.samples.append(sample)
            pack.tokens += added_tokens
            pack.work += added_work
            tokens[index], work[index] = pack.tokens, pack.work
    return packs


def _cost(sample: Sample, hidden_size: float, has_prompt: bool) -> tuple[int, float]:
    """Returns the tokens and the work that a sample adds to a pack.

    At a context of six times the hidden size, attention costs a token as much as all the rest.
    """
    prompt, response = len(sample.prompt), len(sample.rollout.ids)
    tokens = (0 if has_prompt else prompt) + response - 1
    mean_context = prompt + response - tokens / 2
    return tokens, tokens * (1 + mean_context / (6 * hidden_size))

"""Fills packs: flat rows of whole responses, with each group's prompt once and no padding."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xdapo.trainer.samples import Sample

_SEARCH_STEPS = 10


@dataclass(eq=False)
class Pack:
    samples: list[Sample] = field(default_factory=list)
    tokens: int = 0  # at most: responses that start alike take less
    work: float = 0.0  # in tokens that attend to nothing

    def per_token(self, value: Callable[[Sample], Any]) -> NDArray[Any]:
        """One entry for each unmasked token, from a scalar or an array for each sample."""
        masks = [sample.rollout.mask for sample in self.samples]
        return np.concatenate(
            [
                np.broadcast_to(value(s), m.shape)[m]
                for s, m in zip(self.samples, masks, strict=True)
            ]
        )


def fill_packs(
    samples: list[Sample], pack_tokens: int, width: float = math.inf, max_work: float = math.inf
) -> list[Pack]:
    """First fit, a group at a time and longest first, preferring a pack that has the prompt."""
    packs: list[Pack] = []
    tokens, work = np.zeros((2, len(samples)))  # of each pack, for a search that is not in Python
    in_order = sorted(samples, key=lambda s: (s.prompt_key, -len(s.rollout.ids)))
    for _, siblings in groupby(in_order, key=lambda sample: sample.prompt_key):
        with_prompt: list[int] = []
        for sample in siblings:
            size, effort = _cost(sample, width, has_prompt=True)
            fits = (n for n in with_prompt if packs[n].tokens + size <= pack_tokens)
            place = next((n for n in fits if packs[n].work + effort <= max_work), None)
            if place is None:
                size, effort = _cost(sample, width, has_prompt=False)
                room = tokens[: len(packs)] <= pack_tokens - size
                room &= work[: len(packs)] <= max_work - effort
                if (place := int(room.argmax()) if room.any() else len(packs)) == len(packs):
                    packs.append(Pack())
                with_prompt.append(place)
            pack = packs[place]
            pack.samples.append(sample)
            tokens[place] = pack.tokens = pack.tokens + size
            work[place] = pack.work = pack.work + effort
    return packs


def _cost(sample: Sample, width: float, has_prompt: bool) -> tuple[int, float]:
    """Tokens and work. Attention costs a token as much as all else at a context of 6 widths."""
    prompt, response = len(sample.prompt), len(sample.rollout.ids)
    tokens = (0 if has_prompt else prompt) + response - 1
    return tokens, tokens * (1 + (prompt + response - tokens / 2) / (6 * width))


def assign_packs(
    samples: list[Sample], pack_tokens: int, hands: int, width: int
) -> list[list[Pack]]:
    """Equally many packs for each hand, some perhaps empty. `width` is the model's hidden size.

    Ranks meet in every pass, so it is the packs of one pass that must take equally long.
    """
    packs = fill_packs(samples, pack_tokens, width)
    count = math.ceil(len(packs) / hands) * hands
    if packs and hands > 1:  # the least work a pack that needs no further pass
        low, high = 0.0, max(pack.work for pack in packs)
        for _ in range(_SEARCH_STEPS):
            middle = (low + high) / 2
            if len(trial := fill_packs(samples, pack_tokens, width, middle)) <= count:
                packs, high = trial, middle
            else:
                low = middle
        packs.sort(key=lambda pack: -pack.work)
    packs += [Pack() for _ in range(count - len(packs))]
    return [packs[microbatches::hands] for microbatches in range(hands)]

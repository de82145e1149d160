"""Fills packs: flat rows of whole responses, with each group's prompt once and no padding."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xdapo.rollout import Group
from xdapo.train.samples import Sample


@dataclass(eq=False)
class Pack:
    samples: list[Sample] = field(default_factory=list)
    groups: set[Group] = field(default_factory=set)
    tokens: int = 0  # at most: responses that start alike take less

    def cost(self, sample: Sample) -> int:
        prompt = 0 if sample.group in self.groups else len(sample.group.problem.prompt)
        return prompt + len(sample.rollout.ids) - 1

    def add(self, sample: Sample) -> None:
        self.tokens += self.cost(sample)
        self.groups.add(sample.group)
        self.samples.append(sample)

    def per_token(self, value: Callable[[Sample], Any]) -> NDArray[Any]:
        """One entry for each unmasked token, from a scalar or an array for each sample."""
        masks = [sample.rollout.mask for sample in self.samples]
        return np.concatenate(
            [
                np.broadcast_to(value(s), m.shape)[m]
                for s, m in zip(self.samples, masks, strict=True)
            ]
        )


def fill_packs(samples: list[Sample], pack_tokens: int) -> list[Pack]:
    """First fit, a group at a time and longest first, preferring a pack that has the prompt."""
    packs: list[Pack] = []
    for sample in sorted(samples, key=lambda s: (s.group.number, -len(s.rollout.ids))):
        fitting = [pack for pack in packs if pack.tokens + pack.cost(sample) <= pack_tokens]
        if not fitting:
            packs.append(Pack())
            fitting = packs[-1:]
        min(fitting, key=lambda pack: pack.cost(sample)).add(sample)
    return packs

"""Draws problems in a seeded order, each once an epoch."""

import hashlib
from collections.abc import Sequence

import numpy as np

from xdapo.config import Sampler
from xdapo.rollout import Group, Problem, Rollout


class ProblemSampler:
    """A draw depends only on the seed and its number, so `drawn` is the whole state."""

    def __init__(
        self, problems: Sequence[Problem], config: Sampler, seed: int, epochs: int | None
    ) -> None:
        self._problems = problems
        self._config = config
        self._seed = seed
        self._draws = None if epochs is None else epochs * len(problems)
        self._epoch = -1
        self._order = np.empty(0, np.int64)
        self.drawn = 0

    @property
    def remaining(self) -> int | None:
        """Draws left; None if there is no end."""
        return None if self._draws is None else self._draws - self.drawn

    def draw(self) -> Group:
        number = self.drawn
        self.drawn += 1
        epoch, place = divmod(number, len(self._problems))
        if epoch != self._epoch:
            self._epoch = epoch
            self._order = np.random.default_rng([self._seed, epoch]).permutation(
                len(self._problems)
            )
        rollouts = [
            Rollout(_stream(self._seed, number, sibling), self._config.temperature)
            for sibling in range(self._config.samples)
        ]
        return Group(number, self._problems[self._order[place]], rollouts)


def _stream(*key: int) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest())

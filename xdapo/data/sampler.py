"""Draws problems in a seeded order: each of a source's once, before any comes again."""

import hashlib
import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xdapo.config import Sampler
from xdapo.types import Group, Problem, Rollout


class MixturePart(NamedTuple):
    """A run of the problems, and its weight."""

    size: int
    weight: float

    @property
    def exact(self) -> Fraction:
        return Fraction(str(self.weight))  # so that 0.1 to 0.3 is 1 to 3


class ProblemSampler:
    """A draw depends only on the seed and its number, so `drawn` is the whole state."""

    def __init__(
        self,
        problems: Sequence[Problem],
        config: Sampler,
        seed: int,
        epochs: int | None,
        shares: Sequence[MixturePart] = (),
    ) -> None:
        self._problems = problems
        self._config = config
        self._seed = seed
        self._draws = None if epochs is None else epochs * len(problems)
        shares = shares or [MixturePart(len(problems), 1.0)]
        self._starts = [0, *accumulate(share.size for share in shares)]
        # Each one's part of the draws that the shares before it leave.
        self._parts = [s.exact / sum(r.exact for r in shares[i:]) for i, s in enumerate(shares)]
        self._orders: dict[int, tuple[int, NDArray[np.int64]]] = {}  # by share: a lap, its order
        self.drawn = 0

    @property
    def remaining(self) -> int | None:
        """Draws left; None if there is no end."""
        return None if self._draws is None else max(self._draws - self.drawn, 0)

    def draw(self, again: Problem | None = None) -> Group:
        """`again` is the problem that this number had before, which here follows from it."""
        number = self.drawn
        self.drawn += 1
        rollouts = [
            Rollout(stream(self._seed, number, sibling), self._config.temperature)
            for sibling in range(self._config.samples)
        ]
        return Group(number, self._problem(*self._turn(number)), rollouts)

    def observe(self, judged: list[Group], steps: int) -> None:
        """After each step. This and the next three are for a sampler that adapts."""

    def metrics(self) -> dict[str, float | None]:
        return {}

    def state(self) -> dict[str, Any]:
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        pass

    def _turn(self, number: int) -> tuple[int, int]:
        """Whose draw this is, and how many it has had. Turns are evenly spaced, not random."""
        for share, part in enumerate(self._parts[:-1]):
            had = math.ceil(number * part)
            if math.ceil((number + 1) * part) > had:
                return share, had
            number -= had
        return len(self._parts) - 1, number

    def _problem(self, share: int, had: int) -> Problem:
        start, end = self._starts[share : share + 2]
        lap, place = divmod(had, end - start)
        if share not in self._orders or self._orders[share][0] != lap:
            key = [self._seed, lap, share] if share else [self._seed, lap]
            self._orders[share] = lap, np.random.default_rng(key).permutation(end - start)
        return self._problems[start + self._orders[share][1][place]]


def stream(*key: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest())

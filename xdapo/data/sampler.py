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
    """The number of consecutive problems that come from one source, and its mixture weight."""

    size: int
    weight: float

    @property
    def exact_weight(self) -> Fraction:
        return Fraction(str(self.weight))  # so that 0.1 to 0.3 is 1 to 3


class ProblemSampler:
    """Draws the next problem to roll out, from a mixture of sources.

    A draw depends only on the seed and its number, so `drawn` is the whole state.
    """

    def __init__(
        self,
        problems: Sequence[Problem],
        config: Sampler,
        seed: int,
        epochs: int | None,
        mixture: Sequence[MixturePart] = (),
    ) -> None:
        self._problems = problems
        self._config = config
        self._seed = seed
        self._total_draws = None if epochs is None else epochs * len(problems)
        mixture = mixture or [MixturePart(len(problems), 1.0)]
        self._starts = [0, *accumulate(part.size for part in mixture)]
        weights = [part.exact_weight for part in mixture]
        # Each source's fraction of the draws that the sources before it leave.
        self._fractions = [weight / sum(weights[i:]) for i, weight in enumerate(weights)]
        # By source: its current epoch, and that epoch's order.
        self._orders: dict[int, tuple[int, NDArray[np.int64]]] = {}
        self.drawn = 0

    @property
    def remaining(self) -> int | None:
        """The number of draws that are left, or None if there is no end."""
        return None if self._total_draws is None else max(self._total_draws - self.drawn, 0)

    def draw(self, again: Problem | None = None) -> Group:
        """Returns the next draw's group, with nothing generated yet.

        On a resume, `again` is the problem that this draw had before. Only a sampler that adapts
        needs it: here the problem follows from the draw's number.
        """
        number = self.drawn
        self.drawn += 1
        rollouts = [
            Rollout(derive_seed(self._seed, number, sibling), self._config.temperature)
            for sibling in range(self._config.samples)
        ]
        return Group(number, self._problem(*self._source_of(number)), rollouts)

    def observe(self, judged: list[Group], steps: int) -> None:
        """Takes the groups judged in a step, once `steps` are done. A subclass adapts to them."""

    def metrics(self) -> dict[str, float | None]:
        return {}

    def state(self) -> dict[str, Any]:
        """Returns what a checkpoint must hold besides `drawn`, for `restore`."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        pass

    def _source_of(self, number: int) -> tuple[int, int]:
        """Returns which source a draw goes to, and how many draws that source had before.

        Each source's draws are evenly spaced, not random.
        """
        for source, fraction in enumerate(self._fractions[:-1]):
            earlier = math.ceil(number * fraction)
            if math.ceil((number + 1) * fraction) > earlier:
                return source, earlier
            number -= earlier
        return len(self._fractions) - 1, number

    def _problem(self, source: int, earlier_draws: int) -> Problem:
        start, end = self._starts[source : source + 2]
        epoch, place = divmod(earlier_draws, end - start)
        if source not in self._orders or self._orders[source][0] != epoch:
            key = [self._seed, epoch, source] if source else [self._seed, epoch]
            self._orders[source] = epoch, np.random.default_rng(key).permutation(end - start)
        return self._problems[start + self._orders[source][1][place]]


def derive_seed(*key: int | str) -> int:
    """Returns the 64-bit seed of an independent random stream, derived from `key`."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest())

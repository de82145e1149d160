"""Draws problems in a seeded order: each of a source's once, before any comes again."""

import hashlib
import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xdapo.config import Sampler
from xdapo.data.resting import Resting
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

    Problems take turns, in an order that depends only on the seed. Each turn is a draw, unless the
    problem `rests`: then its number is skipped. The chances of that change only between steps.
    """

    def __init__(
        self,
        problems: Sequence[Problem],
        config: Sampler,
        seed: int,
        epochs: int | None,
        mixture: Sequence[MixturePart] = (),
        rests: bool = False,
    ) -> None:
        self._problems = problems
        self._config = config
        self._seed = seed
        self._resting = Resting(problems, config.samples) if rests else None
        self.total_turns = None if epochs is None else epochs * len(problems)
        mixture = mixture or [MixturePart(len(problems), 1.0)]
        self._starts = [0, *accumulate(part.size for part in mixture)]
        weights = [part.exact_weight for part in mixture]
        self._weights = [float(weight / sum(weights)) for weight in weights]
        # Each source's fraction of the turns that the sources before it leave.
        self._fractions = [weight / sum(weights[i:]) for i, weight in enumerate(weights)]
        # By source: its current epoch, and that epoch's order.
        self._orders: dict[int, tuple[int, NDArray[np.int64]]] = {}
        self.drawn = 0  # the number of the next turn

    @property
    def is_used_up(self) -> bool:
        """Whether no turn is left, or every problem that still has one rests in it."""
        return self.total_turns is not None and self._next_draw() >= self.total_turns

    def expected_draws(self) -> float | None:
        """Returns the draws that are left at today's chances, or None if there is no end."""
        if self.total_turns is None:
            return None
        turns = max(self.total_turns - self.drawn, 0)
        if not self._resting:
            return turns
        chances = (self._resting.mean_chance(*bounds) for bounds in pairwise(self._starts))
        return turns * sum(w * chance for w, chance in zip(self._weights, chances, strict=True))

    def draw(self, again: Problem | None = None) -> Group:
        """Returns the next draw's group, with nothing generated yet.

        On a resume, `again` is the problem that this very turn drew before, which so does not rest.
        """
        number = self.drawn if again else self._next_draw()
        self.drawn = number + 1
        rollouts = [
            Rollout(derive_seed(self._seed, number, sibling), self._config.temperature)
            for sibling in range(self._config.samples)
        ]
        problem, _ = self._turn(number)
        chance = self._resting.chance(problem.id) if self._resting else 1.0
        return Group(number, problem, rollouts, chance)

    def observe(self, judged: list[Group], steps: int) -> None:
        """Takes the groups judged in a step, once `steps` are done."""
        if self._resting:
            self._resting.observe(judged)

    def metrics(self) -> dict[str, float | None]:
        return {}

    def state(self) -> dict[str, Any]:
        """Returns what a checkpoint must hold besides `drawn`, for `restore`."""
        return {"streaks": self._resting.state()} if self._resting else {}

    def restore(self, state: dict[str, Any]) -> None:
        if self._resting:
            self._resting.restore(state.get("streaks", {}))

    def _next_draw(self) -> int:
        """Returns the number of the next turn whose problem does not rest."""
        number = self.drawn
        while self._resting:
            problem, lap = self._turn(number)
            if derive_seed(self._seed, lap, problem.id) < self._resting.chance(problem.id) * 2**64:
                break
            number += 1
        return number

    def _source_of(self, number: int) -> tuple[int, int]:
        """Returns which source a turn goes to, and how many turns that source had before.

        Each source's turns are evenly spaced, not random.
        """
        for source, fraction in enumerate(self._fractions[:-1]):
            earlier = math.ceil(number * fraction)
            if math.ceil((number + 1) * fraction) > earlier:
                return source, earlier
            number -= earlier
        return len(self._fractions) - 1, number

    def _turn(self, number: int) -> tuple[Problem, int]:
        """Returns whose turn this is, and in which lap through its source."""
        source, earlier_turns = self._source_of(number)
        start, end = self._starts[source : source + 2]
        epoch, place = divmod(earlier_turns, end - start)
        if source not in self._orders or self._orders[source][0] != epoch:
            key = [self._seed, epoch, source] if source else [self._seed, epoch]
            self._orders[source] = epoch, np.random.default_rng(key).permutation(end - start)
        return self._problems[start + self._orders[source][1][place]], epoch


def derive_seed(*key: int | str) -> int:
    """Returns the 64-bit seed of an independent random stream, derived from `key`."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest())

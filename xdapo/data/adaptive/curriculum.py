"""Draws from the easiest fraction of the problems, which widens until it is all of them."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from xdapo import config as c
from xdapo.errors import InputError
from xdapo.types import Problem

_DEFAULT_COLUMN = "difficulty"
_NUMBER = re.compile(r"(?:(?<!\w)-)?\d*\.?\d+(?:e[-+]?\d+)?")
_WORDS = {"easy": 1.0, "medium": 2.0, "hard": 3.0}


class Curriculum:
    """Decides which problems are open, and draws those in laps: each once before any comes again.

    The order is fixed for a step, so that what a step draws follows from its start.
    """

    def __init__(self, config: c.Curriculum, problems: Sequence[Problem], seed: int) -> None:
        self.open_fraction = config.start
        self.first_draw = 0  # the number of the step's first draw
        self.last_lap: Counter[str] = Counter()  # by problem: the last lap that drew it, from 1
        self.laps_done = 0  # laps through all that was open
        self._config = config
        self._problems = problems
        self._seed = seed
        self._stated_difficulties = stated_difficulties(config, problems)
        self._order: list[Problem] = []

    def turn(self, number: int) -> tuple[Problem, int]:
        """Returns whose turn this is, and in which lap. The turn must be of the current step."""
        laps, place = divmod(number - self.first_draw, len(self._order))
        problem = self._order[place]
        return problem, max(self.last_lap[problem.id], self.laps_done) + laps

    def advance(self, drawn: int, progress: float) -> None:
        """Ends a step: records its draws, and widens to `progress`, which runs from 0 to 1."""
        for number in range(self.first_draw, drawn):
            key = self.turn(number)[0].id
            # A newly opened problem joins the current lap, and has nothing to catch up.
            self.last_lap[key] = max(self.last_lap[key], self.laps_done) + 1
        slowest = min(self.last_lap[problem.id] for problem in self._order)
        self.laps_done = max(self.laps_done, slowest)
        self.first_draw = drawn
        self.open_fraction = self._config.start + (1 - self._config.start) * min(progress, 1)

    def reorder(self, ease: Mapping[str, float]) -> None:
        """Sets the next step's order: the open problems, with those longest not drawn first.

        `ease` is by problem id, and an untried problem counts as average.
        """
        problems, difficulties = self._problems, self._stated_difficulties
        if not difficulties:
            average = fmean(ease.values()) if ease else 0.0
            difficulties = [-ease.get(problem.id, average) for problem in problems]
        tie_breaks = np.random.default_rng([self._seed]).permutation(len(problems))
        open_count = max(math.ceil(self.open_fraction * len(problems) - 1e-9), 1)
        easiest = np.lexsort((tie_breaks, np.array(difficulties)))[:open_count]
        shuffled = np.random.default_rng([self._seed, self.first_draw]).permutation(easiest)
        self._order = sorted((problems[i] for i in shuffled), key=lambda p: self.last_lap[p.id])


def stated_difficulties(config: c.Curriculum, problems: Sequence[Problem]) -> list[float] | None:
    """Returns each problem's difficulty from its column, or None if the data states none."""
    column = config.column or _DEFAULT_COLUMN
    if not config.column and not any(column in problem.columns for problem in problems):
        return None
    return [_difficulty(problem, column) for problem in problems]


def _difficulty(problem: Problem, column: str) -> float:
    value: object = problem.columns
    path = [column] if column in problem.columns else column.split(".")
    for name in path:
        value = value.get(name) if isinstance(value, Mapping) else None
    text = str(value).strip().lower()
    if len(numbers := _NUMBER.findall(text)) == 1:
        return float(numbers[0])
    if text not in _WORDS:
        raise InputError(
            f"the curriculum needs a number, or easy, medium or hard, in the column {column}, but "
            f"{problem.question!r:.60} has {value!r:.40}. Its columns are: "
            f"{', '.join(problem.columns) or 'none'}"
        )
    return _WORDS[text]

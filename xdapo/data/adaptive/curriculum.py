"""Draws from the easiest problems, a share that widens to all of them."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from xdapo import config as c
from xdapo.errors import InputError
from xdapo.types import Problem

_USUAL_COLUMN = "difficulty"
_NUMBER = re.compile(r"(?:(?<!\w)-)?\d*\.?\d+(?:e[-+]?\d+)?")
_WORDS = {"easy": 1.0, "medium": 2.0, "hard": 3.0}


class Curriculum:
    """The order is fixed for a step, so that what a step draws follows from its start."""

    def __init__(self, config: c.Curriculum, problems: Sequence[Problem], seed: int) -> None:
        self.share = config.start
        self.first = 0  # the number of the step's first draw
        self.laps: Counter[str] = Counter()  # by problem: the last lap that drew it, from 1
        self.done = 0  # laps through all that was open
        self._config = config
        self._problems = problems
        self._seed = seed
        self._stated = stated_difficulties(config, problems)
        self._order: list[Problem] = []

    def problem(self, number: int) -> Problem:
        return self._order[(number - self.first) % len(self._order)]

    def advance(self, drawn: int, progress: float) -> None:
        for key in (self.problem(number).id for number in range(self.first, drawn)):
            self.laps[key] = max(self.laps[key], self.done) + 1  # a new one has nothing to catch up
        self.done = max(self.done, min(self.laps[problem.id] for problem in self._order))
        self.first = drawn
        self.share = self._config.start + (1 - self._config.start) * min(progress, 1)

    def arrange(self, ease: Mapping[str, float]) -> None:
        """The open problems, those longest not drawn first. An untried one counts as average."""
        problems, average = self._problems, fmean(ease.values() or [0.0])
        hardness = self._stated or [-ease.get(problem.id, average) for problem in problems]
        ties = np.random.default_rng([self._seed]).permutation(len(problems))
        easiest = np.lexsort((ties, np.array(hardness)))[
            : math.ceil(self.share * len(problems) - 1e-9) or 1
        ]
        shuffled = np.random.default_rng([self._seed, self.first]).permutation(easiest)
        self._order = sorted((problems[i] for i in shuffled), key=lambda p: self.laps[p.id])


def stated_difficulties(config: c.Curriculum, problems: Sequence[Problem]) -> list[float] | None:
    """None if they are to be observed."""
    column = config.column or _USUAL_COLUMN
    if not config.column and not any(column in problem.columns for problem in problems):
        return None
    return [_difficulty(problem, column) for problem in problems]


def _difficulty(problem: Problem, column: str) -> float:
    value = problem.columns
    for name in [column] if column in value else column.split("."):
        value = value.get(name) if isinstance(value, Mapping) else None  # type: ignore[assignment]
    text = str(value).strip().lower()
    if len(numbers := _NUMBER.findall(text)) == 1:
        return float(numbers[0])
    if text not in _WORDS:
        raise InputError(
            f"the curriculum needs a number, or easy, medium or hard, in the column {column}, but "
            f"{problem.messages[-1]['content']!r:.60} has {value!r:.40}. Its columns are: "
            f"{', '.join(problem.columns) or 'none'}"
        )
    return _WORDS[text]

"""Resting: a problem whose groups keep being filtered is drawn in only some of its turns."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from xdapo.types import FilterResult, Group, Problem

PASS_RATE, ATTEMPTS = "pass_rate", "pass_rate_attempts"  # columns that streaks start from

# A solved problem is checked less often, since it is slower to be forgotten than one is learnt.
_FLOOR_IF_RIGHT, _FLOOR = 1 / 8, 1 / 4

log = logging.getLogger(__name__)


class Streak(NamedTuple):
    """Counts the verdicts in a row that have agreed, across a problem's draws."""

    length: int = 0
    correct: bool | None = None  # what they agreed on
    reward: float | None = None  # the same, where they do not say right or wrong


class Resting:
    """Keeps each problem's streak, and gives the chance that it is drawn in its turn."""

    def __init__(self, problems: Sequence[Problem], group_size: int) -> None:
        self._group_size = group_size
        self._ids = [problem.id for problem in problems]
        stated = ((problem.id, _stated_streak(problem, group_size)) for problem in problems)
        self._initial = {key: streak for key, streak in stated if streak}
        self._streaks = dict(self._initial)

    def chance(self, problem_id: str) -> float:
        streak = self._streaks.get(problem_id)
        if not streak or not streak.length:
            return 1.0
        floor = _FLOOR_IF_RIGHT if streak.correct else _FLOOR
        return min(max(self._group_size / (2 * streak.length), floor), 1.0)

    def mean_chance(self, start: int, stop: int) -> float:
        """Returns the mean chance of the problems in this range of the list."""
        return sum(map(self.chance, self._ids[start:stop])) / (stop - start)

    def observe(self, judged: Iterable[Group]) -> None:
        """Extends or resets the streaks. A group that could not be judged changes nothing."""
        for group in sorted(judged, key=lambda group: group.number):
            key = group.problem.id
            if group.filter_result is FilterResult.KEPT:
                self._streaks[key] = Streak()
            elif group.filter_result is not FilterResult.FAILED:
                streak, earlier = _streak_within(group), self._streaks.get(key, Streak())
                if (earlier.correct, earlier.reward) == (streak.correct, streak.reward):
                    streak = streak._replace(length=earlier.length + streak.length)
                self._streaks[key] = streak

    def state(self) -> dict[str, Any]:
        return dict(self._streaks)

    def restore(self, state: dict[str, Any]) -> None:
        self._streaks = self._initial | {key: Streak(*values) for key, values in state.items()}


def _streak_within(group: Group) -> Streak:
    """Returns the streak that a filtered group makes by itself."""
    verdicts = [verdict for _, verdict in group.verdicts()]
    marks = {verdict.correct for verdict in verdicts}
    if len(marks) == 1 and None not in marks:
        return Streak(len(verdicts), correct=marks.pop())
    rewards = {round(v.reward - v.parts.get("progress", 0.0), 9) for v in verdicts}
    return Streak(len(verdicts), reward=rewards.pop() if len(rewards) == 1 else None)


def _stated_streak(problem: Problem, group_size: int) -> Streak | None:
    """Returns the streak that a problem's columns state, or None if they state no pass rate."""
    try:
        rate = float(problem.columns.get(PASS_RATE, ""))
        attempts = int(float(problem.columns.get(ATTEMPTS) or group_size))
    except (TypeError, ValueError, OverflowError):
        return None
    if not 0 <= rate <= 1 or not 0 < attempts < 2**63:
        return None
    return Streak(attempts, correct=rate == 1) if rate in (0, 1) else Streak()


def report_pass_rates(problems: Sequence[Problem]) -> None:
    """Says how many problems start from a stated pass rate, and warns of unreadable ones."""
    rated = [
        p for p in problems if str(p.columns.get(PASS_RATE)).strip() not in ("None", "", "nan")
    ]
    unreadable = [problem for problem in rated if not _stated_streak(problem, 1)]
    if count := len(rated) - len(unreadable):
        log.info("resting: %d problems start from their column %s", count, PASS_RATE)
    if unreadable:
        columns = unreadable[0].columns
        log.warning(
            "resting: %d problems start with no streak, since %s must be from 0 to 1 and %s a "
            "count, unlike %.40r and %.40r",
            len(unreadable),
            PASS_RATE,
            ATTEMPTS,
            columns[PASS_RATE],
            columns.get(ATTEMPTS),
        )

"""Tracks how many groups the filter keeps, to plan admissions and to know when to give up."""

from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

from xdapo.types import FilterResult

_RATE_STEPS = 8


class KeepRate:
    """Estimates the fraction of groups that dynamic sampling keeps.

    It is (kept + 1) / (judged + 1) over the last eight steps, and is fixed during a step.
    """

    def __init__(self, floor: float) -> None:
        self.steps: deque[Sequence[int]] = deque(maxlen=_RATE_STEPS)  # (kept, judged) of each
        self._floor = floor

    @property
    def value(self) -> float:
        kept = sum(step[0] for step in self.steps)
        judged = sum(step[1] for step in self.steps)
        return max(self._floor, (kept + 1) / (judged + 1))


class LowSignalDetector:
    """Detects `window` groups in a row of which fewer than `needed` were kept.

    Groups count in order of admission, not of verdict, since short responses finish first. Once
    that happens, `exhausted` holds the counts of those groups' outcomes until `restart`.
    """

    def __init__(self, window: int, needed: int) -> None:
        self.exhausted: Counter[FilterResult] | None = None
        self._window = window
        self._needed = needed
        self._admitted: dict[int, FilterResult | None] = {}  # by number, in order of admission
        self._recent: deque[FilterResult] = deque()
        self._counts: Counter[FilterResult] = Counter()

    def admit(self, number: int) -> None:
        self._admitted[number] = None

    def forget(self, number: int) -> None:
        """Drops a group that expired, since that admission will never be judged."""
        self._admitted.pop(number, None)
        self._advance()

    def record_outcome(self, number: int, outcome: FilterResult) -> None:
        self._admitted[number] = outcome
        self._advance()

    def restart(self) -> None:
        self.exhausted = None
        self._recent.clear()
        self._counts.clear()

    def state(self) -> dict[str, Any]:
        return {"run": list(self._recent), "admitted": list(self._admitted.items())}

    def restore(self, state: dict[str, Any]) -> None:
        """Loads what `state` returned. The window may have another size by now."""
        self.restart()
        earlier = enumerate(state["run"], start=-len(state["run"]))  # no group has these numbers
        self._admitted = {
            number: FilterResult(name) if name else None
            for number, name in [*earlier, *state["admitted"]]
        }
        self._advance()

    def _advance(self) -> None:
        """Moves judged groups into the window, up to the first that has no outcome yet."""
        while self._admitted:
            number, outcome = next(iter(self._admitted.items()))
            if outcome is None:
                return
            del self._admitted[number]
            self._recent.append(outcome)
            self._counts[outcome] += 1
            if len(self._recent) > self._window:
                self._counts[self._recent.popleft()] -= 1
            is_short = self._counts[FilterResult.KEPT] < self._needed
            if len(self._recent) == self._window and is_short and not self.exhausted:
                self.exhausted = self._counts.copy()

"""How many groups the filter keeps: the rate that admission plans with, and when to give up."""

from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

from xdapo.types import Outcome

_RATE_STEPS = 8


class AcceptanceRate:
    """(kept + 1) / (judged + 1) over the last eight steps, fixed during a step."""

    def __init__(self, floor: float) -> None:
        self.steps: deque[Sequence[int]] = deque(maxlen=_RATE_STEPS)  # (kept, judged) of each
        self._floor = floor

    @property
    def value(self) -> float:
        kept, judged = (sum(step[index] for step in self.steps) for index in (0, 1))
        return max(self._floor, (kept + 1) / (judged + 1))


class DrySpell:
    """Watches for `window` groups in a row, by admission, that hold fewer than `needed` kept."""

    def __init__(self, window: int, needed: int) -> None:
        self.found: Counter[Outcome] | None = None
        self._window = window
        self._needed = needed
        self._admitted: dict[int, Outcome | None] = {}  # by number, in order of admission
        self._run: deque[Outcome] = deque()
        self._counts: Counter[Outcome] = Counter()

    def admit(self, number: int) -> None:
        self._admitted[number] = None

    def forget(self, number: int) -> None:
        """The group was reset, so that admission will never be judged."""
        self._admitted.pop(number, None)
        self._advance()

    def judge(self, number: int, outcome: Outcome) -> None:
        self._admitted[number] = outcome
        self._advance()

    def restart(self) -> None:
        self.found = None
        self._run.clear()
        self._counts.clear()

    def state(self) -> dict[str, Any]:
        return {"run": list(self._run), "admitted": list(self._admitted.items())}

    def restore(self, state: dict[str, Any]) -> None:
        """The window may have another size by now."""
        self.restart()
        earlier = enumerate(state["run"], start=-len(state["run"]))  # no group has these numbers
        self._admitted = {n: name and Outcome(name) for n, name in [*earlier, *state["admitted"]]}
        self._advance()

    def _advance(self) -> None:
        while self._admitted:
            number, outcome = next(iter(self._admitted.items()))
            if outcome is None:
                return
            del self._admitted[number]
            self._run.append(outcome)
            self._counts[outcome] += 1
            if len(self._run) > self._window:
                self._counts[self._run.popleft()] -= 1
            if len(self._run) == self._window and self._counts[Outcome.KEPT] < self._needed:
                self.found = self.found or self._counts.copy()

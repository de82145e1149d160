"""Stops a run once the user's code fails too often. A rare error costs only its own rollout."""

from collections import deque

from xdapo.errors import RunError

_CALLS = 200  # the rate is taken over so many, so that a few early errors stop nothing


class ErrorRate:
    """Counts the errors of the latest calls. `what` and `setting` are names for the message."""

    def __init__(self, what: str, setting: str, most: float) -> None:
        self._what = what
        self._setting = setting
        self._most = most
        self._calls: deque[list[str | None]] = deque(maxlen=_CALLS)

    def add(self, errors: list[str | None], unit: str) -> None:
        """Counts one call, given each of its results' errors. It has failed by their fraction."""
        self._calls.append(errors)
        if not any(errors):
            return
        failed = sum(1 - call.count(None) / len(call) for call in self._calls)
        if failed > self._most * _CALLS:
            first = next(error for call in self._calls for error in call if error)
            raise RunError(
                f"{self._what} failed on {failed:.0f} of the last {len(self._calls)} {unit}, "
                f"above {self._setting}; first with {first}"
            )

"""What every judger offers."""

from typing import Protocol

from xdapo.types import Problem, Verdict


class Judger(Protocol):
    """A class that inherits from this gets `forfeit` and `close` as they are here."""

    def accepts(self, problem: Problem) -> bool:
        """Whether any response to this problem could be judged right."""

    async def judge(self, response: str, problem: Problem) -> Verdict: ...

    def forfeit(self, problem: Problem) -> Verdict:
        """The verdict on a response that is wrong without being read."""
        return right_or_wrong(False)

    async def close(self) -> None:
        """Ends its processes, if it has any."""
        return None


def right_or_wrong(correct: bool, answer: str | None = None) -> Verdict:
    return Verdict(1.0 if correct else -1.0, correct, answer=answer)

"""The interface that every judger implements."""

from typing import Protocol

from xdapo.types import Problem, Verdict


class Judger(Protocol):
    """A reward function, which scores one response to one problem.

    A class that inherits from this protocol need define only `accepts` and `judge`.
    """

    def accepts(self, problem: Problem) -> bool:
        """Returns whether any response to this problem could be judged right."""

    async def judge(self, response: str, problem: Problem) -> Verdict:
        """Returns the response's verdict. An exception leaves the response out of training."""

    def default_verdict(self, problem: Problem) -> Verdict:
        """Returns the default reward, for a response that counts as wrong without being read.

        That is one cut off at the token limit, or one that lacks the `judger.after` marker.
        """
        return right_or_wrong(False)

    async def close(self) -> None:
        """Ends the judger's worker processes, if it has any."""
        return None


def right_or_wrong(correct: bool, answer: str | None = None) -> Verdict:
    """Returns a verdict with DAPO's reward: +1 if correct, and -1 if not."""
    return Verdict(1.0 if correct else -1.0, correct, answer=answer)

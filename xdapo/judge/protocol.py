"""The interface that every judger implements."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from xdapo.types import FinishReason, Ids, Messages, Problem, Verdict

Result = Verdict | Exception  # an exception leaves its response out of training


class UnscoredError(Exception):
    """The judger chose to give a response no reward."""


@dataclass(frozen=True)
class Response:
    """One response, with all that a judger may want to know of it."""

    text: str  # the model's last turn, without its stop token
    finish: FinishReason = FinishReason.STOP
    token_ids: Ids = field(default_factory=lambda: np.empty(0, np.int32))
    step: int = 0  # the step whose metrics will report it
    finished_steps: int = 0
    total_steps: int | None = None
    # Decodes the messages after the prompt, with or without special tokens. Few judgers ask.
    decode_turns: Callable[[bool], Messages] | None = None
    is_excerpt: bool = False  # `text` is only what follows a marker
    environment: Any = None  # the user's instance that the episode ran in
    own_prompt: Messages | None = None  # the episodes of one group can begin differently

    def turns(self) -> Messages:
        """Returns the messages that follow the prompt."""
        if self.decode_turns:
            return self.decode_turns(True)
        return [{"role": "assistant", "content": self.text}]

    def plain_turns(self) -> Messages:
        """Returns the messages to judge as TRL and verl decode them, with no special tokens."""
        if self.decode_turns and not self.is_excerpt:
            return self.decode_turns(False)
        return [{"role": "assistant", "content": self.text}]


class Judger(Protocol):
    """A reward function, which scores responses to one problem.

    A class that inherits from this protocol need define only `accepts` and `score`.
    """

    def accepts(self, problem: Problem) -> bool:
        """Returns whether any response to this problem could be judged right."""

    async def score(self, responses: Sequence[Response], problem: Problem) -> list[Result]:
        """Returns a result for each response. It gets one at a time unless it `needs_group`."""

    def needs_group(self, problem: Problem) -> bool:
        """Returns whether it must see this problem's sibling responses together."""
        return False

    def default_verdict(self, problem: Problem) -> Verdict:
        """Returns the default reward, for a response that counts as wrong without being read.

        That is one cut off at the token limit, or one that lacks the `judger.after` marker.
        """
        return right_or_wrong(False)

    async def close(self) -> None:
        """Ends the judger's worker processes, if it has any."""
        return None


class TextJudger(Judger, Protocol):
    """A built-in judger, which reads one text at a time and never gives less than its default."""

    async def judge(self, response: str, problem: Problem) -> Verdict:
        """Returns the response's verdict."""

    async def score(self, responses: Sequence[Response], problem: Problem) -> list[Result]:
        results: list[Result] = []
        for response in responses:
            try:
                results.append(await self.judge(response.text, problem))
            except Exception as error:
                results.append(error)
        return results


def right_or_wrong(correct: bool, answer: str | None = None) -> Verdict:
    """Returns a verdict with DAPO's reward: +1 if correct, and -1 if not."""
    return Verdict(1.0 if correct else -1.0, correct, answer=answer)


def at_most(default: Verdict, judged: Sequence[Result]) -> Verdict:
    """Lowers a default reward to the lowest judged one, if that is lower."""
    rewards = [result.reward for result in judged if isinstance(result, Verdict)]
    return replace(default, reward=min([default.reward, *rewards]))

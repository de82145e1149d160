"""The interface between the multi-turn loop and each kind of environment."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from xdapo.types import Messages, Step

ToolSpec = dict[str, Any]  # as OpenAI's API and chat templates take it


class Opening(NamedTuple):
    """The messages that an episode begins with, and the tools that the model may call in it."""

    messages: Messages
    tools: list[ToolSpec] | None = None


@dataclass(frozen=True)
class Turn:
    """One turn of the model's, as an environment gets it."""

    text: str
    stop_token: str = ""  # the text of the token that ended it, if one did
    is_last: bool = False  # no observation will be shown, whatever the environment says
    is_cut_off: bool = False
    conversation: Callable[[], Messages] = list  # decodes the prompt and all turns up to this one


class Environment(Protocol):
    """Answers the model's turns in one episode. A class that inherits need define only `step`.

    A method that raises `UserCodeError` fails its episode. Any other error ends the run.
    """

    instance: Any = None  # the user's own object, if there is one

    async def reset(self, seed: int) -> Opening | None:
        """Begins the episode. It returns None if the problem's prompt is the one to use."""
        return None

    async def step(self, turn: Turn) -> Step:
        """Takes the model's turn. The observation of its result is a list of messages."""

    async def final_reward(self) -> float:
        """Returns what is added to the last step's reward, once the episode is over."""
        return 0.0

    async def close(self) -> None:
        return None

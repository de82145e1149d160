"""The configs of rollouts that have several turns."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from xdapo.config.base import Section, is_function
from xdapo.config.resuming import OnResume


class AgentSection(Section):
    """The settings that every kind of multi-turn rollout has."""

    max_turns: Annotated[int, Field(ge=2)] = 8
    """The most turns that the model takes in one rollout."""

    workers: Annotated[PositiveInt, OnResume.FREE] = 16
    """The most calls of your functions that run at once."""

    timeout_s: Annotated[PositiveFloat, OnResume.FREE] = 60.0
    """The most seconds that one call may take."""

    processes: Annotated[bool, OnResume.FREE] = False
    """Runs the calls in worker processes, which a timeout kills
    (docs/judging.md#threads-and-processes)."""


class Tools(AgentSection):
    """Lets the model call Python functions as tools (docs/extending.md#tools)."""

    kind: Literal["tools"] = "tools"
    """Names the kind, as in the override `agent=tools`. It is never set by hand."""

    functions: Annotated[tuple[Callable[..., Any], ...], Field(min_length=1)]
    """The tools, sync or async. Each one's name, docstring and annotated arguments go into the
    system message."""


class Dialogue(AgentSection):
    """Answers each of the model's turns with a function (docs/extending.md#an-agent-loop).

    A plain `agent=f` is short for `c.Dialogue(reply=f)`.
    """

    kind: Literal["dialogue"] = "dialogue"
    """Names the kind, as in the override `agent=dialogue`. It is never set by hand."""

    reply: Callable[..., Any]
    """`reply(messages, answer, **columns)`, sync or async, returns the user's next message, or
    `None` to end."""


def _expand_shorthand(value: Any) -> Any:
    return Dialogue(reply=value) if is_function(value) else value


AnyAgent = Annotated[
    Tools | Dialogue, Field(discriminator="kind"), BeforeValidator(_expand_shorthand)
]

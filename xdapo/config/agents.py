"""The configs of rollouts that have several turns."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from xdapo.config.base import BelowOne, Section, is_function
from xdapo.config.resuming import OnResume

_MAX_OPEN = 100_000


class ReplySection(Section):
    """The settings of the rollouts in which plain functions answer the model."""

    max_turns: Annotated[int, Field(ge=2)] = 8
    """The most turns that the model takes in one rollout."""

    workers: Annotated[PositiveInt, OnResume.FREE] = 16
    """The most calls of your functions that run at once."""

    timeout_s: Annotated[PositiveFloat, OnResume.FREE] = 60.0
    """The most seconds that one call may take."""

    processes: Annotated[bool, OnResume.FREE] = False
    """Runs the calls in worker processes, which a timeout kills
    (docs/judging.md#threads-and-processes)."""


class Tools(ReplySection):
    """Lets the model call Python functions as tools (docs/environments.md#tools)."""

    kind: Literal["tools"] = "tools"
    """Names the kind, as in the override `agent=tools`. It is never set by hand."""

    functions: Annotated[tuple[Callable[..., Any], ...], Field(min_length=1)]
    """The tools, sync or async. Each one's name, docstring and annotated arguments go into the
    prompt."""

    format: Literal["hermes", "native"] = "hermes"
    """How tools are shown and called. `"hermes"` describes them in the system message, and reads
    JSON within `<tool_call>` tags. `"native"` uses the model's own chat template, `tool` role and
    call syntax."""


class Dialogue(ReplySection):
    """Answers each of the model's turns with a function (docs/environments.md#a-dialogue).

    A plain `agent=f` is short for `c.Dialogue(reply=f)`.
    """

    kind: Literal["dialogue"] = "dialogue"
    """Names the kind, as in the override `agent=dialogue`. It is never set by hand."""

    reply: Callable[..., Any]
    """`reply(messages, answer, **columns)`, sync or async, returns the user's next message, or
    `None` to end."""


class EpisodeSection(Section):
    """The settings of the rollouts that have a state and a reward of their own."""

    max_error_rate: Annotated[BelowOne | None, OnResume.FREE] = None
    """The run stops if more than this fraction of 200 episodes fail. `None` is the judger's
    `max_error_rate`, or 0.1 with no judger."""


class Environment(EpisodeSection):
    """Plays each rollout in an environment of its own (docs/environments.md)."""

    kind: Literal["environment"] = "environment"
    """Names the kind, as in the override `agent=environment`. It is never set by hand."""

    factory: Callable[..., Any]
    """A class, or a function of no arguments that returns an instance. That has `reset` and `step`,
    as in xdapo or Gymnasium, or it has `reset` and tools, as in TRL."""

    max_turns: PositiveInt = 8
    """The most turns that the model takes in one episode."""

    max_open: Annotated[PositiveInt, Field(le=_MAX_OPEN), OnResume.FREE] = 1024
    """The most instances that are open at once for training. An evaluation may open as many again.
    The limit is 100,000."""

    timeout_s: Annotated[PositiveFloat, OnResume.FREE] = 60.0
    """The most seconds that one call of an instance's method may take."""

    replay: Annotated[bool, OnResume.FREE] = True
    """Whether a resume rebuilds an open episode by taking its actions again. Without that, it
    starts again."""

    global_random: bool | None = None
    """Set it if the environment draws from the global `random` or `np.random`. Its calls then run
    one at a time, and each instance keeps its own state of both. `None` is on for GEM's games."""


class Agent(EpisodeSection):
    """Trains an agent that talks to the model through an OpenAI-compatible API (docs/agents.md)."""

    kind: Literal["agent"] = "agent"
    """Names the kind, as in the override `agent=agent`. It is never set by hand."""

    function: Callable[..., Any]
    """`function(base_url, api_key, **columns)`, sync or async, plays one episode. It returns what a
    judger does: a bool, a number or an `xdapo.Verdict`."""

    max_turns: PositiveInt = 64
    """The most chat requests in one episode."""

    max_open: Annotated[PositiveInt, Field(le=_MAX_OPEN), OnResume.FREE] = 256
    """The most episodes that run at once for training. An evaluation may run as many again. The
    limit is 100,000."""

    timeout_s: Annotated[PositiveFloat, OnResume.FREE] = 600.0
    """The most seconds that one episode may take, less the time in which it waits for the model."""


def _expand_shorthand(value: Any) -> Any:
    return Dialogue(reply=value) if is_function(value) else value


AnyAgent = Annotated[
    Tools | Dialogue | Environment | Agent,
    Field(discriminator="kind"),
    BeforeValidator(_expand_shorthand),
]

"""The environment of `c.Environment`: a user's class with `step`, or with tools as in TRL."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from xdapo import config as c
from xdapo.envs.arguments import row_arguments
from xdapo.envs.global_random import GlobalRandom
from xdapo.envs.instance import Instance
from xdapo.envs.protocol import Environment, Opening, ToolSpec, Turn
from xdapo.envs.results import as_first_observation, as_reward, as_step
from xdapo.envs.tool_formats import NativeFormat, ToolFormat
from xdapo.envs.tools import CheckedTool, answer_calls, describe_tools, error_text, result_text
from xdapo.errors import InputError
from xdapo.types import Messages, Problem, Step
from xdapo.user_code.binding import Binder
from xdapo.user_code.calls import Limits, UserCalls
from xdapo.user_code.errors import CallTimeoutError, UserCodeError
from xdapo.user_code.worker import Call

_NOT_TOOLS = ("reset", "get_reward", "close")
_RESET = "reset(seed, **columns)"


class EnvironmentFactory:
    """Holds what all instances of the user's environment share."""

    def __init__(self, config: c.Environment, tool_format: ToolFormat) -> None:
        self.make = config.factory
        self.tool_format = tool_format
        self.global_random = GlobalRandom(config.global_random)
        # Training and evaluation each have their instances, and one can be closed while in a call.
        self.calls = UserCalls([], Limits("agent", 4 * config.max_open, config.timeout_s, None))
        self._tools: dict[type, dict[str, ToolSpec]] = {}
        if not isinstance(self.make, type) and hasattr(self.make, "reset"):
            raise InputError(
                "agent.factory is an instance: give its class, since each rollout needs one"
            )
        Binder(self.make, "agent.factory", "factory()", positional=0).check({})

    def check(self, problems: list[Problem]) -> None:
        """Refuses now a class that could not be used, without making an instance of it."""
        if isinstance(self.make, type) and not hasattr(self.make, "__getattr__"):
            _check_methods(self.make)
            if inspect.isfunction(reset := inspect.getattr_static(self.make, "reset")):
                binder = reset_binder(reset.__get__(object()))
                for problem in problems:
                    row_arguments(binder, problem, seed=0)

    def tools_of(self, instance: Any) -> dict[str, ToolSpec] | None:
        """Returns the tools of a class in TRL's style, or None for one whose `step` takes turns."""
        kind = type(instance)
        _check_methods(instance)
        if hasattr(instance, "step") and not _is_step_a_tool(instance):
            return None
        if kind not in self._tools:
            methods = [getattr(instance, name) for name in _tool_names(kind)]
            self._tools[kind] = describe_tools(methods, isinstance(self.tool_format, NativeFormat))
        return self._tools[kind]


class UserEnvironment(Environment):
    """Plays one episode in a new instance of the user's environment."""

    def __init__(self, factory: EnvironmentFactory, problem: Problem) -> None:
        self._factory = factory
        self._problem = problem
        self._instance = Instance(factory.calls, factory.global_random)
        self._tools: dict[str, ToolSpec] | None = None

    async def reset(self, seed: int) -> Opening:
        await self._instance.create(self._factory.make)
        self.instance = self._instance.object
        self._tools = self._factory.tools_of(self.instance)
        arguments = row_arguments(reset_binder(self.instance.reset), self._problem, seed)
        call = Call((), arguments, as_first_observation)
        observation = await self._instance.call(self.instance.reset, call)
        return Opening(self._first_messages(observation), [*(self._tools or {}).values()] or None)

    def _first_messages(self, observation: str | Messages | None) -> Messages:
        """Returns the prompt: the row's, with the first observation in its question's place."""
        row = self._problem.messages
        system = [message for message in row[:1] if message["role"] == "system"]
        if observation is None:
            if row == system:
                raise InputError(
                    "the environment's reset returned None, and the row has no question"
                )
            return row
        if not isinstance(observation, str):
            return observation if observation[0]["role"] == "system" else [*system, *observation]
        if self._tools is not None and row != system:  # TRL adds it to the question
            return [*row[:-1], {**row[-1], "content": row[-1]["content"] + observation}]
        return [*system, {"role": "user", "content": observation}]

    async def step(self, turn: Turn) -> Step:
        tool_format = self._factory.tool_format
        if self._tools is None:
            step: Step = await self._instance.call(
                self.instance.step, Call((turn.text,), {}, partial(as_step, is_last=turn.is_last))
            )
        elif not turn.is_cut_off and (
            calls := tool_format.parse(turn, [*self._tools.values()]).calls
        ):
            step = Step(await answer_calls(calls, self._tools, self._run_tool))
        else:
            step = Step(done=True)
        if isinstance(step.observation, list):
            return replace(step, observation=tool_format.observation(step.observation))
        return step

    async def _run_tool(self, name: str, arguments: dict[str, Any]) -> str:
        tool = CheckedTool(getattr(self.instance, name))
        try:
            return str(await self._instance.call(tool, Call((arguments,), convert=result_text)))
        except CallTimeoutError:  # the instance's state is unknown, so the episode cannot go on
            raise
        except UserCodeError as error:
            return error_text(error)

    async def final_reward(self) -> float:
        if self._tools is None or not hasattr(self.instance, "get_reward"):
            return 0.0
        return float(await self._instance.call(self.instance.get_reward, Call(convert=as_reward)))

    async def close(self) -> None:
        await self._instance.close()


def reset_binder(reset: Callable[..., Any]) -> Binder:
    return Binder(reset, "the environment's reset", _RESET, positional=0)


def _tool_names(kind: type) -> list[str]:
    names = (name for name, _ in inspect.getmembers(kind, inspect.isfunction))
    return [name for name in names if not name.startswith("_") and name not in _NOT_TOOLS]


def _is_step_a_tool(instance: Any) -> bool:
    """Returns whether `step` is one of TRL's tools: it says that it returns only a text."""
    returns = inspect.signature(instance.step).return_annotation
    if returns is inspect.Signature.empty:
        return hasattr(instance, "get_reward") and "Args:" in (instance.step.__doc__ or "")
    return returns in (str, "str")


def _check_methods(environment: Any) -> None:
    kind = environment if isinstance(environment, type) else type(environment)
    if not hasattr(environment, "reset"):
        raise InputError(f"agent.factory gives a {kind.__name__}, which has no method reset")
    if not (
        hasattr(environment, "step") or hasattr(environment, "get_reward") or _tool_names(kind)
    ):
        raise InputError(f"agent.factory gives a {kind.__name__}, which has no method step")

"""Describes Python functions as tools, and runs the model's calls of them."""

import inspect
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import cached_property, wraps
from typing import Any, cast

from pydantic import PydanticUserError, TypeAdapter, ValidationError, validate_call

from xdapo import config as c
from xdapo.envs.protocol import Environment, ToolSpec, Turn
from xdapo.envs.rendering import call_id
from xdapo.envs.tool_calls import ToolCall
from xdapo.envs.tool_formats import ToolFormat
from xdapo.errors import InputError
from xdapo.types import Messages, Step
from xdapo.user_code.calls import Limits, UserCalls
from xdapo.user_code.errors import UserCodeError
from xdapo.user_code.worker import Call

_MAX_CALLS = 16  # in one turn

# Given a tool's name and the model's arguments, it returns the text that the model reads.
RunTool = Callable[[str, dict[str, Any]], Awaitable[str]]


def describe_tools(functions: Sequence[Callable[..., Any]], native: bool) -> dict[str, ToolSpec]:
    """Returns each function's description, by its name. An unfit one is refused."""
    specs: dict[str, ToolSpec] = {}
    for function in functions:
        plain = inspect.unwrap(function)
        if not inspect.isfunction(plain) and not inspect.ismethod(plain):
            raise InputError(f"agent.functions: {function!r:.80} is no plain function")
        if (name := function.__name__) in specs or not name.isidentifier():
            raise InputError(f"agent.functions: each needs a name of its own, not {name}")
        try:
            schema = TypeAdapter(cast(Any, _as_function(function))).json_schema()
        except (PydanticUserError, NameError) as error:
            cause = str(error).split("\n")[0]
            raise InputError(f"the tool {name}'s arguments are not JSON: {cause}") from None
        fields = {key: _untitled(item) for key, item in schema.get("properties", {}).items()}
        spec = {"name": name, "description": inspect.getdoc(function) or ""}
        spec_with_fields = spec | {"parameters": schema | {"properties": fields}}
        specs[name] = {"type": "function", "function": spec_with_fields}
        if native:
            specs[name] = _as_transformers_describes(function) or specs[name]
    return specs


def _as_transformers_describes(function: Callable[..., Any]) -> ToolSpec | None:
    """Returns what the model will be shown after training, given a Google-style docstring."""
    from transformers.utils import chat_template_utils as utils

    try:
        spec: ToolSpec = utils.get_json_schema(function)
    except (utils.DocstringParsingException, utils.TypeHintParsingException):
        return None
    return spec


async def answer_calls(
    calls: list[ToolCall], tools: Mapping[str, ToolSpec], run: RunTool
) -> Messages:
    """Returns a message with each call's result. The model is told of a bad call, and can learn."""
    messages = []
    for index, call in enumerate(calls[: _MAX_CALLS + 1]):
        if index == _MAX_CALLS:
            text = f"Error: only {_MAX_CALLS} calls a turn are run"
        elif call.error:
            text = f"Error: {call.error}"
        elif call.name not in tools:
            text = f"Error: the tools are {', '.join(tools)}"
        else:
            text = await run(call.name, call.arguments or {})
        name = call.name if call.name in tools else "tool"  # a template may show it unescaped
        messages.append(
            {"role": "tool", "name": name, "tool_call_id": call_id(index), "content": text}
        )
    return messages


class CheckedTool:
    """Calls a tool with the model's arguments, or says which of them is wrong."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    @cached_property
    def _validated(self) -> Callable[..., Any]:
        return validate_call(_as_function(self._function))

    def __call__(self, arguments: dict[str, Any]) -> Any:
        try:
            return self._validated(**arguments)
        except ValidationError as error:
            first = error.errors()[0]
            return f"Error: {'.'.join(map(str, first['loc']))}: {first['msg']}"


def result_text(result: Any) -> str:
    return result if isinstance(result, str) else json.dumps(result, default=str)


def error_text(error: UserCodeError) -> str:
    return f"Error: {error.cause:.500}"


class ToolEnvironment(Environment):
    """The environment of `c.Tools`. It has no state, so all rollouts share one."""

    def __init__(self, config: c.Tools, tool_format: ToolFormat) -> None:
        self.tools = describe_tools(config.functions, native=config.format == "native")
        limits = Limits("agent", config.workers, config.timeout_s, config.processes)
        self.calls = UserCalls([CheckedTool(function) for function in config.functions], limits)
        self._format = tool_format

    async def step(self, turn: Turn) -> Step:
        if turn.is_last or not (calls := self._format.parse(turn, [*self.tools.values()]).calls):
            return Step(done=True)
        return Step(self._format.observation(await answer_calls(calls, self.tools, self._run)))

    async def _run(self, name: str, arguments: dict[str, Any]) -> str:
        call = Call((arguments,), convert=result_text, function=list(self.tools).index(name))
        try:
            return str(await self.calls.run(call))
        except UserCodeError as error:
            return error_text(error)


def _as_function(tool: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a plain function with the tool's signature, however it is decorated, for pydantic."""
    return wraps(tool)(lambda *arguments, **keywords: tool(*arguments, **keywords))


def _untitled(schema: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in schema.items() if key != "title"}

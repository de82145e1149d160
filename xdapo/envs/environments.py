"""What answers the model between its turns: tools, or a function of the user's."""

import inspect
import json
import re
from collections.abc import Callable
from functools import cached_property, wraps
from typing import Any, cast

from pydantic import PydanticUserError, TypeAdapter, ValidationError, validate_call

from xdapo import config as c
from xdapo.errors import InputError, RunError
from xdapo.types import Messages, Problem
from xdapo.user_code.binding import Binder
from xdapo.user_code.calls import Limits, UserCalls
from xdapo.user_code.errors import UserCodeError, report
from xdapo.user_code.worker import Call

_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|(?=<tool_call>)|\Z)", re.DOTALL)
_MAX_CALLS = 16  # in one turn
_INSTRUCTIONS = """You can call these tools:
<tools>
{tools}
</tools>
To call one, write this and end your turn:
<tool_call>
{{"name": NAME, "arguments": {{...}}}}
</tool_call>"""


class ToolEnvironment:
    """Runs the tool calls in the model's last turn, and returns their results.

    A bad call, and a tool's own error, go back to the model, which can learn from them.
    """

    def __init__(self, config: c.Tools) -> None:
        self._tools: dict[str, int] = {}  # each one's place, by name
        specs: list[str] = []
        for function in config.functions:
            plain = inspect.unwrap(function)
            if not inspect.isfunction(plain) and not inspect.ismethod(plain):
                raise InputError(f"agent.functions: {function!r:.80} is no plain function")
            if (name := function.__name__) in self._tools or not name.isidentifier():
                raise InputError(f"agent.functions: each needs a name of its own, not {name}")
            try:
                schema = TypeAdapter(cast(Any, _as_function(function))).json_schema()
            except (PydanticUserError, NameError) as error:
                cause = str(error).split("\n")[0]
                raise InputError(f"the tool {name}'s arguments are not JSON: {cause}") from None
            self._tools[name] = len(specs)
            fields = {k: _untitled(v) for k, v in schema.get("properties", {}).items()}
            spec = {"name": name, "description": inspect.getdoc(function) or ""}
            specs.append(json.dumps(spec | {"parameters": schema | {"properties": fields}}))
        self.instructions = _INSTRUCTIONS.format(tools="\n".join(specs))
        self._calls = UserCalls([_Tool(function) for function in config.functions], _limits(config))

    async def __call__(self, messages: Messages, problem: Problem) -> str | None:
        calls = _CALL.findall(messages[-1]["content"].rpartition("</think>")[2])
        results = [await self._run(call) for call in calls[:_MAX_CALLS]]
        if len(calls) > _MAX_CALLS:
            results.append(f"Error: only {_MAX_CALLS} calls a turn are run")
        return "\n".join(f"<tool_response>\n{text}\n</tool_response>" for text in results) or None

    async def _run(self, text: str) -> str:
        try:
            call = json.loads(text)
            name, arguments = str(call["name"]), {**call.get("arguments", {})}
        except (ValueError, LookupError, TypeError, RecursionError):
            return 'Error: a call is JSON, with a "name" and an object of "arguments"'
        if name not in self._tools:
            return f"Error: the tools are {', '.join(self._tools)}"
        try:
            request = Call((arguments,), convert=_as_text, function=self._tools[name])
            return str(await self._calls.run(request))
        except UserCodeError as error:
            return f"Error: {error.cause:.500}"

    async def close(self) -> None:
        await self._calls.close()


class _Tool:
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


def _as_function(tool: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a plain function with the tool's signature, however it is decorated, for pydantic."""
    return wraps(tool)(lambda *arguments, **keywords: tool(*arguments, **keywords))


def _as_text(result: Any) -> str:
    return result if isinstance(result, str) else json.dumps(result, default=str)


def _limits(config: c.Tools | c.Dialogue) -> Limits:
    return Limits("agent", config.workers, config.timeout_s, config.processes)


def _untitled(schema: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in schema.items() if key != "title"}


class DialogueEnvironment:
    """Answers each turn with what the user's `reply` function returns."""

    instructions = None

    def __init__(self, config: c.Dialogue) -> None:
        self._calls = UserCalls([config.reply], _limits(config))
        self.binder = Binder(config.reply, "agent.reply", "reply(messages, answer, **columns)")

    async def close(self) -> None:
        await self._calls.close()

    async def __call__(self, messages: Messages, problem: Problem) -> str | None:
        call = Call((messages, problem.answer), self.binder.select(problem.columns))
        try:
            text = await self._calls.run(call)
        except UserCodeError as error:
            report("agent.reply", error)
            raise RunError(f"agent.reply failed with {error}") from None
        if text is not None and not isinstance(text, str):
            raise RunError(f"agent.reply returns a string or None, not {text!r:.80}")
        return text


def build_environment(
    config: c.Tools | c.Dialogue | None,
) -> ToolEnvironment | DialogueEnvironment | None:
    if config is None:
        return None
    return ToolEnvironment(config) if isinstance(config, c.Tools) else DialogueEnvironment(config)

"""What answers the model between its turns: tools, or a function of the user's."""

import inspect
import json
import re
from collections.abc import Callable
from typing import Any, cast

from pydantic import PydanticUserError, TypeAdapter, ValidationError, validate_call

from xdapo import config as c
from xdapo.errors import InputError, RunError, format_error
from xdapo.types import Messages, Problem
from xdapo.utils.user_code import ColumnBinder, UserCalls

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
        self._calls = UserCalls("agent", config.workers, config.timeout_s)
        self._tools: dict[str, Callable[..., Any]] = {}
        specs = []
        for function in config.functions:
            if not inspect.isfunction(function) and not inspect.ismethod(function):
                raise InputError(f"agent.functions: {function!r:.80} is no plain function")
            if (name := function.__name__) in self._tools or not name.isidentifier():
                raise InputError(f"agent.functions: each needs a name of its own, not {name}")
            try:
                schema = TypeAdapter(cast(Any, function)).json_schema()
                self._tools[name] = validate_call(function)
            except (PydanticUserError, NameError) as error:
                cause = str(error).split("\n")[0]
                raise InputError(f"the tool {name}'s arguments are not JSON: {cause}") from None
            fields = {k: _untitled(v) for k, v in schema.get("properties", {}).items()}
            spec = {"name": name, "description": inspect.getdoc(function) or ""}
            specs.append(json.dumps(spec | {"parameters": schema | {"properties": fields}}))
        self.instructions = _INSTRUCTIONS.format(tools="\n".join(specs))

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
            result = await self._calls.run(self._tools[name], (), arguments)
            return result if isinstance(result, str) else json.dumps(result, default=str)
        except ValidationError as error:
            first = error.errors()[0]
            return f"Error: {'.'.join(map(str, first['loc']))}: {first['msg']}"
        except Exception as error:
            return f"Error: {format_error(error):.500}"


def _untitled(schema: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in schema.items() if key != "title"}


class DialogueEnvironment:
    """Answers each turn with what the user's `reply` function returns."""

    instructions = None

    def __init__(self, config: c.Dialogue) -> None:
        self._function = config.reply
        self._calls = UserCalls("agent", config.workers, config.timeout_s)
        self.binder = ColumnBinder(
            config.reply, "agent.reply", "reply(messages, answer, **columns)"
        )

    async def __call__(self, messages: Messages, problem: Problem) -> str | None:
        arguments = messages, problem.answer
        try:
            text = await self._calls.run(self._function, arguments, self.binder.columns(problem))
        except Exception as error:
            raise RunError(f"agent.reply failed with {format_error(error)}") from None
        if text is not None and not isinstance(text, str):
            raise RunError(f"agent.reply returns a string or None, not {text!r:.80}")
        return text


def build_environment(
    config: c.Tools | c.Dialogue | None,
) -> ToolEnvironment | DialogueEnvironment | None:
    if config is None:
        return None
    return ToolEnvironment(config) if isinstance(config, c.Tools) else DialogueEnvironment(config)

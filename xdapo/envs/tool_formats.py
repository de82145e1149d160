"""How tools are shown to a model, how it calls them, and how their results come back."""

import json
from typing import Protocol

from xdapo.data.prompts import Renderer
from xdapo.envs.protocol import ToolSpec, Turn
from xdapo.envs.rendering import TurnRenderer, tool_call_message
from xdapo.envs.tool_calls import (
    CallParser,
    ToolCall,
    parse_hermes,
    parse_llama,
    parse_xml,
    template_parser,
)
from xdapo.errors import InputError
from xdapo.types import Messages

_INSTRUCTIONS = """You can call these tools:
<tools>
{tools}
</tools>
To call one, write this and end your turn:
<tool_call>
{{"name": NAME, "arguments": {{...}}}}
</tool_call>"""
_SAMPLE_CALL = ToolCall("xdapo0tool", {"text": "xdapo0text"})
_SAMPLE_TOOL = {
    "type": "function",
    "function": {
        "name": _SAMPLE_CALL.name,
        "description": "A tool.",
        "parameters": {
            "type": "object",
            "properties": {"text": {"type": "string", "description": "A text."}},
            "required": ["text"],
        },
    },
}
_QUESTION = {"role": "user", "content": "?"}


class ToolFormat(Protocol):
    """Translates between a conversation with tools and what the model reads and writes."""

    parse: CallParser

    def prompt(
        self, messages: Messages, tools: list[ToolSpec] | None
    ) -> tuple[Messages, list[ToolSpec] | None]:
        """Returns the messages and tools to give the chat template for a whole conversation."""

    def observation(self, messages: Messages) -> Messages:
        """Returns the messages to give the chat template for those between two turns."""


class HermesFormat:
    """Describes tools in the system message, so it works with any chat template."""

    def __init__(self, turns: TurnRenderer) -> None:
        self.parse: CallParser = parse_hermes
        self._turns = turns

    def prompt(self, messages: Messages, tools: list[ToolSpec] | None) -> tuple[Messages, None]:
        messages = self.observation(messages)
        return (with_instructions(messages, tools) if tools else messages), None

    def observation(self, messages: Messages) -> Messages:
        converted: Messages = []
        previous_role = None
        for message in messages:
            role, text = message["role"], message["content"]
            if role == "tool":
                text = f"<tool_response>\n{self._turns.escape_result(text)}\n</tool_response>"
                if previous_role == "tool":
                    text = f"{converted.pop()['content']}\n{text}"
            for call in message.get("tool_calls") or ():
                tagged = f"<tool_call>\n{json.dumps(call['function'])}\n</tool_call>"
                text = f"{text}\n{tagged}" if text else tagged
            converted.append({"role": "user" if role == "tool" else role, "content": text})
            previous_role = role
        return converted


def with_instructions(messages: Messages, tools: list[ToolSpec]) -> Messages:
    """Returns the messages with a description of the tools at the end of the system message."""
    text = _INSTRUCTIONS.format(tools="\n".join(json.dumps(tool["function"]) for tool in tools))
    first, *rest = messages
    if first["role"] == "system":
        return [{**first, "content": f"{first['content']}\n\n{text}"}, *rest]
    return [{"role": "system", "content": text}, *messages]


class NativeFormat:
    """Leaves tools and their results to the model's chat template, and reads the model's syntax."""

    def __init__(self, renderer: Renderer) -> None:
        self.parse = _find_parser(renderer)

    def prompt(
        self, messages: Messages, tools: list[ToolSpec] | None
    ) -> tuple[Messages, list[ToolSpec] | None]:
        return messages, tools

    def observation(self, messages: Messages) -> Messages:
        return messages


def shows_tools(renderer: Renderer) -> bool:
    """Returns whether the chat template puts tools into the prompt. Many just ignore them."""
    try:
        return _SAMPLE_CALL.name in renderer.render_messages([_QUESTION], [_SAMPLE_TOOL])
    except InputError:
        return False


def best_format(renderer: Renderer, turns: TurnRenderer) -> ToolFormat:
    """Returns the model's own format if it has one that can be read, and otherwise Hermes'."""
    try:
        return NativeFormat(renderer)
    except InputError:
        return HermesFormat(turns)


def _find_parser(renderer: Renderer) -> CallParser:
    """Returns the tokenizer's own parser, or the one that reads the template's own calls."""
    if not shows_tools(renderer):
        raise InputError(
            'agent.format is "native", but the chat template does not show tools: use "hermes"'
        )
    prompt = renderer.render_messages([_QUESTION], [_SAMPLE_TOOL])
    if getattr(renderer.tokenizer, "response_template", None):
        return template_parser(
            renderer.tokenizer.parse_response, prompt, renderer.end_of_turn().strip()
        )
    call = tool_call_message([{"name": _SAMPLE_CALL.name}], _SAMPLE_CALL.arguments)
    text = renderer.render_messages([_QUESTION, call], [_SAMPLE_TOOL], opens_turn=False)
    if "xdapo0text" not in text and "<tool_call>" in prompt:  # it only tells how to call
        return parse_xml if "<function=" in prompt else parse_hermes
    for parser, start in (
        (parse_hermes, "<tool_call>"),
        (parse_xml, "<tool_call>"),
        (parse_llama, '{"name"'),
    ):
        if parser(Turn(text[text.rfind(start) :]), [_SAMPLE_TOOL]).calls[:1] == [_SAMPLE_CALL]:
            return parser
    raise InputError(
        'agent.format is "native", but xdapo cannot read this model\'s tool calls: give its '
        'tokenizer a response_template, or use "hermes"'
    )

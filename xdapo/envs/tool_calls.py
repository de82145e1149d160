"""Reads the tool calls out of a model's turn, in each syntax that models are trained on."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xdapo.envs.protocol import ToolSpec, Turn

_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|(?=<tool_call>)|\Z)", re.DOTALL)
_LLAMA_START = re.compile(r'\s*(?:<\|python_tag\|>\s*|(?=\{\s*"(?:name|type)"\s*:))')
_LLAMA_SEPARATOR = re.compile(r"[\s;]*")
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
# For transformers' parser, which also gives each argument the type that its tool declares.
_XML_TEMPLATE = {
    "start_anchor": "<tool_call>",
    "fields": {
        "tool_calls": {
            "open_pattern": r"<function=(?P<name>[^<>\n]+)>",
            "close": "</function>",
            "repeats": True,
            "content": "xml-inline",
            "content_args": {
                "tag_pattern": r"<parameter=(?P<key>[^<>\n]+)>\n?(?P<value>.*?)\n?</parameter>"
            },
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        }
    },
}


class ToolCall(NamedTuple):
    """One call of a tool. If it could not be read, `error` tells the model what to write."""

    name: str = ""
    arguments: dict[str, Any] | None = None
    error: str | None = None


@dataclass(frozen=True)
class ParsedTurn:
    """A turn's tool calls, and its text without them."""

    content: str
    calls: list[ToolCall] = field(default_factory=list)
    reasoning: str | None = None  # only a response template sets it apart from the content


CallParser = Callable[[Turn, list[ToolSpec]], ParsedTurn]


def parse_hermes(turn: Turn, tools: list[ToolSpec]) -> ParsedTurn:
    """Reads `<tool_call>{"name": ..., "arguments": ...}</tool_call>`, as Qwen2.5 and Qwen3 do."""

    def read(text: str) -> list[ToolCall]:
        return [_as_call(json.loads(text))]

    return _parse_tagged(turn, read, 'a call is JSON, with a "name" and an object of "arguments"')


def parse_xml(turn: Turn, tools: list[ToolSpec]) -> ParsedTurn:
    """Reads `<tool_call><function=NAME><parameter=KEY>...`, as Qwen3.5 and Qwen3-Coder write."""
    from transformers.utils.chat_parsing import parse_response

    def read(text: str) -> list[ToolCall]:
        if text.count("<parameter=") != text.count("</parameter>"):
            raise ValueError  # the parser would pass over the open one
        message = parse_response(text, _XML_TEMPLATE, prefix="", tools=tools)
        return [_as_call(call["function"]) for call in message["tool_calls"]]

    advice = "a call is <function=NAME><parameter=KEY>VALUE</parameter></function>"
    return _parse_tagged(turn, read, advice)


def parse_llama(turn: Turn, tools: list[ToolSpec]) -> ParsedTurn:
    """Reads a turn that is only `{"name": ..., "parameters": ...}`, as Llama 3 writes."""
    if not (start := _LLAMA_START.match(turn.text)):
        return ParsedTurn(turn.text)
    calls, place = [], start.end()
    try:
        while place < len(turn.text):
            value, place = json.JSONDecoder().raw_decode(turn.text, place)
            if "parameters" not in value and "arguments" not in value:
                return ParsedTurn(turn.text)  # an answer in JSON that happens to have a name
            calls.append(_as_call(value))
            place = _LLAMA_SEPARATOR.match(turn.text, place).end()  # type: ignore[union-attr]
    except _MALFORMED:
        calls.append(ToolCall(error='a call is JSON, with a "name" and an object of "parameters"'))
    return ParsedTurn("", calls)


def template_parser(
    parse_response: Callable[..., dict[str, Any]], prompt: str, end_of_turn: str
) -> CallParser:
    """Returns a parser for a tokenizer with a response template. `prompt` opens a turn."""

    def parse(turn: Turn, tools: list[ToolSpec]) -> ParsedTurn:
        # A template may know only one of the model's stop tokens.
        for ending in dict.fromkeys([turn.stop_token, end_of_turn]):
            with suppress(*_MALFORMED):
                message = parse_response(turn.text + ending, prefix=prompt, tools=tools)
                calls = [_as_call(c.get("function", c)) for c in message.get("tool_calls") or ()]
                content = str(message.get("content") or "").removesuffix(ending)
                if not content and not calls:  # the model has not kept to its format
                    return ParsedTurn(turn.text)
                reasoning = message.get("reasoning_content", message.get("thinking"))
                return ParsedTurn(content, calls, reasoning)
        return ParsedTurn(turn.text, [ToolCall(error="the call is malformed")])

    return parse


def _parse_tagged(turn: Turn, read: Callable[[str], list[ToolCall]], advice: str) -> ParsedTurn:
    """Reads what is within each `<tool_call>` tag. A call that was only thought of is not made."""
    thinking, end, rest = turn.text.rpartition("</think>")
    calls = []
    for text in _TAGGED.findall(rest):
        try:
            calls += read(text)
        except _MALFORMED:
            calls.append(ToolCall(error=advice))
    if not calls:
        return ParsedTurn(turn.text)
    return ParsedTurn((thinking + end + _TAGGED.sub("", rest)).rstrip(), calls)


def _as_call(value: Any) -> ToolCall:
    arguments = value.get("arguments", value.get("parameters", {}))
    return ToolCall(str(value["name"]), {**arguments})

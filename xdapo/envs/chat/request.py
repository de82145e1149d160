"""Checks a chat request, and keeps what may decide the answer. docs/agents.md lists the rest."""

import hashlib
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError
from pydantic_core import from_json

from xdapo.config.base import Text
from xdapo.envs.protocol import ToolSpec
from xdapo.types import Messages

# Each would change what is sampled in a way that the loss cannot follow, or asks for what is not
# offered. The values are those that ask for nothing.
_REFUSED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "logit_bias": ({},),
    "response_format": ({"type": "text"},),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "modalities": (["text"],),
    "function_call": ("none",),
    "continue_final_message": (False,),
    "ignore_eos": (False,),
    **dict.fromkeys(
        ("functions", "audio", "structured_outputs", "allowed_token_ids", "bad_words"), ()
    ),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
}
_HARMLESS = {"user", "metadata", "store", "service_tier", "prompt_cache_key", "safety_identifier"}
_MAX_STOP_CHARACTERS = 256


class RequestError(Exception):
    """A request is answered with an error, in the form of OpenAI's API."""

    def __init__(self, message: str, code: str = "invalid_request", status: int = 400) -> None:
        super().__init__(message)
        self.code, self.status = code, status


class _Function(BaseModel):
    name: str
    arguments: str | dict[str, Any] = "{}"


class _ToolCall(BaseModel):
    id: str = ""
    function: _Function


class _TextPart(BaseModel):
    type: Literal["text"]
    text: str


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[_TextPart] | str | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[_ToolCall] | None = None
    reasoning_content: str | None = None


class _ToolFunction(BaseModel, extra="allow"):
    name: str


class _Tool(BaseModel):
    type: Literal["function"] = "function"
    function: _ToolFunction


class _StreamOptions(BaseModel):
    include_usage: bool | None = False


_Stop = Annotated[Text, Field(max_length=_MAX_STOP_CHARACTERS)]


class _Body(BaseModel):
    model_config = ConfigDict(extra="allow")

    messages: Annotated[list[_Message], Field(min_length=1)]
    model: str | None = None
    tools: list[_Tool] | None = None
    tool_choice: Any = None
    stop: Annotated[list[_Stop], Field(max_length=16)] | _Stop | None = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stream: bool | None = False
    stream_options: _StreamOptions | None = None


@dataclass(frozen=True)
class ChatRequest:
    """One request for a turn of the model's."""

    messages: Messages  # as chat templates take them
    tools: list[ToolSpec] | None = None
    may_call_tools: bool = True
    stop: tuple[str, ...] = ()
    max_tokens: int | None = None
    model: str = "xdapo"
    streams: bool = False
    streams_usage: bool = False
    overruled: tuple[str, ...] = ()  # the names of the parameters that have no effect
    digest: str = ""  # of the body, which a retry repeats


def parse_request(raw: bytes) -> ChatRequest:
    """Returns what a request's body asks for, or raises a RequestError."""
    try:
        body = _Body.model_validate_json(raw)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(str(part) for part in first["loc"] if "[" not in str(part)) or "the body"
        raise RequestError(f"{place}: {first['msg']}") from None
    extras = {name: value for name, value in (body.model_extra or {}).items() if value is not None}
    refused = [name for name in _REFUSED if name in extras and extras[name] not in _REFUSED[name]]
    if body.tool_choice not in (None, "auto", "none"):
        refused.append("tool_choice")
    if refused:
        raise RequestError(
            f"{refused[0]} cannot be used in training: each request gets one unconstrained sample",
            "unsupported_parameter",
        )
    if body.messages[-1].role == "assistant":
        raise RequestError("messages: the last one cannot be the assistant's")
    return ChatRequest(
        messages=_plain_messages(body.messages),
        tools=[tool.model_dump() for tool in body.tools] if body.tools else None,
        may_call_tools=body.tool_choice != "none",
        stop=(body.stop,) if isinstance(body.stop, str) else tuple(body.stop or ()),
        max_tokens=body.max_completion_tokens or body.max_tokens,
        model=body.model or "xdapo",
        streams=bool(body.stream),
        streams_usage=bool(body.stream_options and body.stream_options.include_usage),
        overruled=tuple(name for name in extras if name not in _REFUSED and name not in _HARMLESS),
        digest=hashlib.blake2b(raw, digest_size=16).hexdigest(),
    )


def _plain_messages(messages: list[_Message]) -> Messages:
    """Returns the messages in one spelling, so that equal conversations compare as equal."""
    plain = []
    tool_names: dict[str, str] = {}
    for message in messages:
        content = message.content or ""
        item: dict[str, Any] = {
            "role": "system" if message.role == "developer" else message.role,
            "content": content if isinstance(content, str) else "".join(p.text for p in content),
        }
        if message.role == "assistant" and message.reasoning_content:
            item["reasoning_content"] = message.reasoning_content
        if message.role == "assistant" and message.tool_calls:
            item["tool_calls"] = [_plain_call(call) for call in message.tool_calls]
            tool_names |= {call.id: call.function.name for call in message.tool_calls}
        if message.role == "tool":
            item["tool_call_id"] = message.tool_call_id or ""
            item["name"] = tool_names.get(item["tool_call_id"]) or message.name or "tool"
        plain.append(item)
    return plain


def _plain_call(call: _ToolCall) -> dict[str, Any]:
    arguments = call.function.arguments
    try:
        parsed = {**(from_json(arguments or "{}") if isinstance(arguments, str) else arguments)}
    except (ValueError, TypeError):
        raise RequestError("a tool call's arguments must be a JSON object") from None
    function = {"name": call.function.name, "arguments": parsed}
    return {"id": call.id, "type": "function", "function": function}

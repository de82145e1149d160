"""Reads a question, given as text or as a chat in one of the usual spellings, into messages."""

import json
import re
from contextlib import suppress
from typing import Any

from xdapo.data.columns import find_column, parse_json_text
from xdapo.data.rows import RowError
from xdapo.types import Messages

_CHAT_AS_TEXT = re.compile(r"""\[\s*\{\s*['"](?:role|content|from|value)['"]""")
_LEGACY_CHAT_AS_TEXT = re.compile(r"""\[\s*\{\s*['"](?:role|content)['"]""")
_ROLES = {  # ShareGPT's, LangChain's and Gemini's names for them
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "ai", "model"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "function"), "tool"),
    **{role: role for role in ("system", "user", "assistant", "tool")},
}
_OTHER_FIELDS = ("tool_calls", "tool_call_id", "name", "reasoning_content", "thinking")
_NOT_A_QUESTION = "the question must be text, or a list of messages with role and content"
TEXT_ONLY = "images, audio and video are not supported: xdapo trains on text"


class NoQuestionError(RowError):
    """A row's question is missing or empty."""


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and find_column(value, ("role", "from"))[0] is not None


def is_plain_text(question: Any, is_legacy: bool) -> bool:
    """Returns whether a question is text, and no chat that was saved as text."""
    chat = _LEGACY_CHAT_AS_TEXT if is_legacy else _CHAT_AS_TEXT
    return isinstance(question, str) and not chat.match(question)


def read_messages(question: Any, is_legacy: bool) -> Messages:
    """Returns the messages. The last is the user's, a tool's, or the start of the assistant's."""
    if is_plain_text(question, is_legacy):
        question = [{"role": "user", "content": question}]
    items = parse_json_text(question, _CHAT_AS_TEXT)
    if not isinstance(items, list):
        raise RowError(_NOT_A_QUESTION)
    messages = [_message(parse_json_text(item), is_legacy) for item in items]
    asked = [message["content"] for message in messages if message["role"] == "user"]
    if messages and not asked:
        roles = ", ".join(message["role"] for message in messages)
        raise RowError(f"one of the messages must be the user's, but they are from {roles:.80}")
    if not asked or not asked[-1].strip():
        raise NoQuestionError("the question is empty")
    if messages[-1]["role"] not in ("user", "tool", "assistant") or "tool_calls" in messages[-1]:
        raise RowError(
            "the last message must be the user's, a tool's, or text for the model to continue"
        )
    try:
        json.dumps(messages, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise RowError("the question holds half of a surrogate pair") from None
    return messages


def with_template(messages: Messages, template: str) -> Messages:
    """Returns the messages with the user's last one in the place of the template's `{problem}`."""
    wrapped = list(messages)
    for index, message in reversed(list(enumerate(messages))):
        if message["role"] == "user":
            # Not str.format: templates are full of LaTeX braces.
            wrapped[index] = message | {
                "content": template.replace("{problem}", message["content"])
            }
            break
    return wrapped


def with_parsed_arguments(calls: Any) -> Any:
    """Returns tool calls as chat templates take them: OpenAI's have their arguments as text."""
    parsed = []
    with suppress(RowError, AttributeError, TypeError):  # any other form is the template's to read
        for call in calls:
            function = call.get("function", call)
            function = function | {"arguments": parse_json_text(function.get("arguments", {}))}
            parsed.append(call | {"function": function} if "function" in call else function)
        return parsed
    return calls


def _message(item: Any, is_legacy: bool) -> dict[str, Any]:
    fields = item if isinstance(item, dict) else {}
    role = fields.get("role") or find_column(fields, ("role", "from"))[1]
    content = fields.get("content") or find_column(fields, ("content", "value"))[1]
    if not isinstance(role, str):
        raise RowError(_NOT_A_QUESTION)
    if is_legacy and isinstance(content, str) and "from" not in fields:
        return {"role": role, "content": content}
    others = {name: _storable(fields[name]) for name in _OTHER_FIELDS if fields.get(name)}
    if role == "function_call":  # ShareGPT gives a call a turn of its own
        call = {"type": "function", "function": _storable(parse_json_text(content))}
        role, content, others = "assistant", "", {"tool_calls": [call]}
    elif older := fields.get("function_call"):  # as in OpenAI's first format
        others.setdefault("tool_calls", [{"type": "function", "function": _storable(older)}])
    if content is None and "tool_calls" in others:
        content = ""
    return {"role": _ROLES.get(role.strip().lower(), role), "content": _text(content), **others}


def _text(content: Any) -> str:
    """Returns a message's content as text. Parts with no space between them get a line break."""
    text = ""
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, dict):
            if re.search("image|audio|video", str(part.get("type") or list(part))):
                raise RowError(TEXT_ONLY)
            part = part.get("text")
        if not isinstance(part, str):
            raise RowError(_NOT_A_QUESTION)
        text += f"\n{part}" if text[-1:].strip() and part[:1].strip() else part
    return text


def _storable(value: Any) -> Any:
    """Returns a field as the journal can store it, without the nulls that parquet adds."""
    if isinstance(value, dict):
        return {name: _storable(item) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_storable(item) for item in value]
    if value is None or (isinstance(value, int) and abs(value) < 2**63):
        return value
    return float(value) if isinstance(value, float) else str(value)

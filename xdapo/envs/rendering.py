"""Turns the messages of an episode into tokens, and never tokenizes an earlier turn again.

A chat template can change earlier turns when it renders a longer conversation. So an observation is
rendered after a stand-in for the model's turn, and only the text that follows that is kept.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np

from xdapo.data.prompts import Renderer
from xdapo.envs.protocol import ToolSpec
from xdapo.errors import InputError
from xdapo.types import Ids, Messages

_TURN = "xdapo0turn"
_RESULT = "xdapo0result"
_TAG = re.compile(r"</?[\w|:-]{3,}>|\[/?[A-Z_]{3,}\]")
_TOOL_TAGS = ("<tool_response", "</tool_response", "<tool_call", "</tool_call")
_MAX_TOKEN_CHARACTERS = 64  # on average; a text longer than that allows is not even tokenized


class TurnRenderer:
    """Renders the prompts and observations of episodes, in which no text can pass for markup."""

    def __init__(self, renderer: Renderer, stop_ids: frozenset[int]) -> None:
        self._renderer = renderer
        self._tokenizer = renderer.tokenizer
        self._stop_ids = stop_ids

    def prompt_ids(self, messages: Messages, tools: list[ToolSpec] | None, most: int) -> Ids | None:
        """Returns a conversation's tokens, up to the model's turn, or None if above `most`."""
        text = self._renderer.render_prompt(self._escaped(messages), self._as_text(tools))
        return self._ids(text, most, add_special_tokens=not self._renderer.has_template)

    def observation_ids(self, messages: Messages, last_token: int, most: int) -> Ids | None:
        """Returns the tokens from the end of the model's turn to the start of its next one.

        It returns None if there are more than `most`.
        """
        messages, roles = self._escaped(messages), [message["role"] for message in messages]
        written = self._tokenizer.decode([last_token])
        if roles == ["user"]:  # the usual case needs no template
            before, after = self._user_frame
            if written in self._stop_texts and written in before:
                before = before[before.index(written) :]  # Cohere's turns end in two tokens
            text = before + messages[0]["content"] + after
        elif roles[0] == "tool":
            text = self._after_tool_calls(messages)
        else:
            text = self._after_turn(messages)
        if self._renderer.has_template:  # the model has usually written the end of its turn
            endings = [written]
            if roles[0] == "tool" and last_token in self._stop_ids:
                endings += self._stop_texts  # Llama ends a call with another token than a reply
            text = text.removeprefix(next(filter(text.startswith, endings), ""))
        return self._ids(text, most, add_special_tokens=False)

    def check(self, with_tool_role: bool = False) -> None:
        """Raises an InputError if the chat template cannot show an observation."""
        self.observation_ids([{"role": "user", "content": ""}], last_token=0, most=0)
        if with_tool_role and _RESULT not in self._tool_frame:
            raise InputError("the chat template does not show messages of the tool role")

    def escape_result(self, text: str) -> str:
        """Returns a tool's output, with a space put into each tag that the model may know."""
        return _broken(self._result_markup, text)

    def _escaped(self, messages: Messages) -> Messages:
        escaped = []
        for message in messages:
            text = message["content"].encode(errors="replace").decode()
            if message["role"] == "tool":
                text = self.escape_result(text)
            elif message["role"] == "assistant":
                text = _broken(self._turn_endings, text)
            else:
                text = _broken(self._special_tokens, text)
            others = {key: item for key, item in message.items() if key != "content"}
            escaped.append(self._as_text(others) | {"content": text})
        return escaped

    def _as_text(self, value: Any) -> Any:
        """Returns JSON data, such as a tool's description, with no special token in any string."""
        if isinstance(value, dict):
            return {self._as_text(key): self._as_text(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._as_text(item) for item in value]
        return _broken(self._special_tokens, value) if isinstance(value, str) else value

    def _ids(self, text: str, most: int, add_special_tokens: bool) -> Ids | None:
        if len(text) > _MAX_TOKEN_CHARACTERS * most:
            return None
        text = text.encode(errors="replace").decode()
        ids = self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        return np.array(ids, np.int32) if len(ids) <= most else None

    def _after_turn(self, messages: Messages) -> str:
        """Returns the text that follows a turn of the model's, given the messages after it."""
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _TURN}]
        _, found, text = self._renderer.render_messages([*turns, *messages]).partition(_TURN)
        if not found:
            raise InputError("agent needs a chat template that shows each turn once")
        return text

    def _after_tool_calls(self, messages: Messages) -> str:
        """Returns the text that follows the model's tool calls, given their results."""
        results = [message for message in messages if message["role"] == "tool"]
        question, render = {"role": "user", "content": "?"}, self._renderer.render_messages
        call = tool_call_message(results, {"text": _TURN})
        try:
            before = render([question, call], opens_turn=False)
        except InputError:  # Llama's template shows only one call a turn, but any number of results
            call = tool_call_message(results[:1], {"text": _TURN})
            before = render([question, call], opens_turn=False)
        if _TURN not in before:  # the template does not show calls
            return self._after_turn(messages)
        call_end = before.rpartition(_TURN)[2]
        text = render([question, call, *messages]).split(_TURN, before.count(_TURN))[-1]
        # The model wrote the call up to its stop token, or all of it if the template shows none.
        shared = os.path.commonprefix([call_end, text])  # noqa: RUF071
        stops = [shared.index(stop) for stop in self._stop_texts if stop in shared]
        return text[min(stops, default=len(shared)) :]

    @cached_property
    def _user_frame(self) -> list[str]:
        """The text that the chat template puts before and after a user's message."""
        parts = self._after_turn([{"role": "user", "content": _RESULT}]).split(_RESULT)
        if len(parts) != 2:
            raise InputError("agent needs a chat template that shows each turn once")
        return parts

    @cached_property
    def _tool_frame(self) -> str:
        """A tool's result as the chat template shows it, or "" if that has no tool role."""
        try:
            return self._after_tool_calls([{"role": "tool", "name": "tool", "content": _RESULT}])
        except InputError:
            return ""

    @cached_property
    def _stop_texts(self) -> list[str]:
        texts = (self._tokenizer.decode([token]) for token in sorted(self._stop_ids))
        return [text for text in texts if text.strip()]

    @cached_property
    def _special_texts(self) -> list[str]:
        return [t.content for t in self._tokenizer.added_tokens_decoder.values() if t.special]

    @cached_property
    def _special_tokens(self) -> re.Pattern[str]:
        return _starts_of(self._special_texts)

    @cached_property
    def _turn_endings(self) -> re.Pattern[str]:
        """The special tokens that part turns. The model's own text may hold the others."""
        frames = "".join(self._user_frame)
        texts = (text for text in self._special_texts if text in frames or text in self._stop_texts)
        return _starts_of(text for text in texts if "think" not in text)

    @cached_property
    def _result_markup(self) -> re.Pattern[str]:
        """The special tokens, the tags that are tokens, and those around a result or a call."""
        added = (token.content for token in self._tokenizer.added_tokens_decoder.values())
        tags = [text for text in added if re.fullmatch(r"[<\[].+[>\]]", text)]
        framing = _TAG.findall(self._tool_frame)
        return _starts_of([*self._special_texts, *tags, *framing, *_TOOL_TAGS])


def tool_call_message(results: Messages, arguments: dict[str, Any] | None) -> dict[str, Any]:
    """Returns a turn of the model's that makes the calls which these results answer."""
    calls = [
        {
            "id": result.get("tool_call_id") or call_id(index),
            "type": "function",
            "function": {"name": result.get("name") or "tool", "arguments": arguments},
        }
        for index, result in enumerate(results)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def call_id(number: int) -> str:
    """Returns a tool call's id. Mistral's templates take only nine letters or digits."""
    return f"call{number % 100_000:05d}"


def _starts_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern for the first character of each of the texts, wherever it stands."""
    rests = defaultdict(set)
    for text in filter(str.strip, texts):
        rests[text[0]].add(re.escape(text[1:]))
    choices = (f"{re.escape(first)}(?={'|'.join(sorted(rest))})" for first, rest in rests.items())
    return re.compile("|".join(choices) or "(?!)")


def _broken(starts: re.Pattern[str], text: str) -> str:
    """Returns the text with a space after the first character of each piece of markup."""
    return starts.sub(r"\g<0> ", text)

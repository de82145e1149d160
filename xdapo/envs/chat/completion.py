"""Words the model's turn as OpenAI's API does, whole or as a stream of chunks."""

import json
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from xdapo.envs.chat.request import ChatRequest


@dataclass(frozen=True)
class Completion:
    """The answer to one request."""

    message: dict[str, Any]  # as `ChatRequest.messages` would hold it
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int

    def as_json(self, request: ChatRequest) -> bytes:
        choice = {"message": self._api_message(), "finish_reason": self.finish_reason}
        body = _envelope(request, "chat.completion") | _choices(choice) | {"usage": self._usage()}
        return json.dumps(body).encode()

    def as_events(self, request: ChatRequest) -> bytes:
        """Returns all of a stream at once, since an engine hands over only whole turns."""
        envelope = _envelope(request, "chat.completion.chunk")
        events = [json.dumps(envelope | chunk) for chunk in self._chunks(request.streams_usage)]
        return "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"]).encode()

    def _chunks(self, with_usage: bool) -> Iterator[dict[str, Any]]:
        message = self._api_message()
        calls = message.pop("tool_calls", [])
        yield _choices({"delta": message, "finish_reason": None})
        for index, call in enumerate(calls):
            delta = {"tool_calls": [{"index": index, **call}]}
            yield _choices({"delta": delta, "finish_reason": None})
        yield _choices({"delta": {}, "finish_reason": self.finish_reason})
        if with_usage:
            yield {"choices": [], "usage": self._usage()}

    def _api_message(self) -> dict[str, Any]:
        message = dict(self.message)
        if calls := message.get("tool_calls"):
            message["content"] = message["content"] or None
            message["tool_calls"] = [_with_arguments_as_text(call) for call in calls]
        return message

    def _usage(self) -> dict[str, int]:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
        }


def _envelope(request: ChatRequest, kind: str) -> dict[str, Any]:
    identifier = f"chatcmpl-{uuid.uuid4().hex}"
    return {"id": identifier, "object": kind, "created": int(time.time()), "model": request.model}


def _choices(choice: dict[str, Any]) -> dict[str, Any]:
    return {"choices": [{"index": 0, "logprobs": None, **choice}]}


def _with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return call | {"function": function | {"arguments": json.dumps(function["arguments"])}}

"""Checks what a user's environment returns, in xdapo's form or Gymnasium's, and makes it plain."""

import json
import math
from collections.abc import Mapping
from typing import Any

from xdapo.judge.results import as_scalar, is_number
from xdapo.types import Messages, Step

_ROLES = ("system", "user", "assistant", "tool")


def as_first_observation(result: Any) -> str | Messages | None:
    """Converts what `reset` returns: an observation, None, or Gymnasium's `(observation, info)`."""
    if isinstance(result, tuple) and len(result) == 2 and _is_info(result[1]):
        result = _with_affixes(*result)
    return result if result is None or isinstance(result, str) else _as_messages(result)


def as_step(result: Any, is_last: bool) -> Step:
    """Converts what `step` returns: a `Step`, or Gymnasium's five values or Gym's four."""
    if isinstance(result, tuple) and len(result) in (4, 5) and _is_info(result[-1]):
        observation, reward, *ends, info = result
        result = Step(_with_affixes(observation, info), reward, any(ends), info.get("is_success"))
    if not isinstance(result, Step):
        raise TypeError(
            "step returns an xdapo.Step or (observation, reward, terminated, truncated, info), "
            f"not {result!r:.80}"
        )
    observation = None  # the model never reads the last one
    if not (result.done or is_last):
        observation = _as_messages(result.observation)
        if any(message["role"] == "assistant" for message in observation):
            raise ValueError("an observation cannot hold a message of the assistant's")
    correct = None if result.correct is None else bool(result.correct)
    return Step(observation, as_reward(result.reward), bool(result.done), correct)


def as_reward(value: Any) -> float:
    if not is_number(value := as_scalar(value)) or not math.isfinite(value):
        raise TypeError(f"a reward is a finite number, not {value!r:.80}")
    return float(value)


def _is_info(value: Any) -> bool:
    return isinstance(value, Mapping) and "role" not in value


def _with_affixes(observation: Any, info: Mapping[str, Any]) -> Any:
    """Adds GEM's `prefix` and `suffix`, which may hold the board, unless a wrapper has done so."""
    if not isinstance(observation, str):
        return observation
    prefix, suffix = info.get("prefix"), info.get("suffix")
    if isinstance(prefix, str) and prefix not in observation:
        observation = prefix + observation
    if isinstance(suffix, str) and suffix not in observation:
        observation = f"{observation.rstrip()}\n{suffix}"
    return observation


def _as_messages(observation: Any) -> Messages:
    if isinstance(observation, str):
        return [{"role": "user", "content": str(observation)}]
    messages = [observation] if isinstance(observation, Mapping) else observation
    if not (isinstance(messages, list | tuple) and messages and all(map(_is_message, messages))):
        raise TypeError(
            "an observation is text, or messages that each have a role and a text as their "
            f"content, not {observation!r:.80}"
        )
    plain: Messages = json.loads(json.dumps([dict(message) for message in messages]))
    return plain


def _is_message(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    return value.get("role") in _ROLES and isinstance(value.get("content"), str)

"""Finds the question and the gold answer in a row."""

import re
from decimal import Decimal
from typing import Any

from xdapo.data.files import Row, WrittenFloat

_QUESTION_COLUMNS = ("prompt", "messages", "question", "problem")
_ANSWER_COLUMNS = ("reward_model", "answer", "ground_truth")
_GSM8K_ANSWER = re.compile(r"####[ \t]*([^\n]*)\Z")


class ShapeError(ValueError):
    pass


def split_row(row: Row) -> tuple[list[dict[str, str]], str, Row]:
    """The row's messages, its gold answer and its other columns."""
    question, answer = _find(row, _QUESTION_COLUMNS), _find(row, _ANSWER_COLUMNS)
    others = {name: value for name, value in row.items() if name not in (question, answer)}
    return _messages(row[question]), _gold(row[answer]), others


def _find(row: Row, wanted: tuple[str, ...]) -> str:
    names = {name.strip().lower(): name for name, value in row.items() if value is not None}
    for name in wanted:
        if name in names:
            return names[name]
    raise ShapeError(f"no value in any of the columns {', '.join(wanted)}; it has {', '.join(row)}")


def _messages(value: Any) -> list[dict[str, str]]:
    if isinstance(value, str):
        value = [{"role": "user", "content": value}]
    if not isinstance(value, list) or not all(map(_is_message, value)):
        raise ShapeError("the question must be text, or a list of messages with role and content")
    messages = [{"role": item["role"], "content": item["content"]} for item in value]
    if not messages or messages[-1]["role"] != "user":
        raise ShapeError("the last message must be the user's")
    if not messages[-1]["content"].strip():
        raise ShapeError("the question is empty")
    try:
        "".join(message["content"] for message in messages).encode()
    except UnicodeEncodeError:
        raise ShapeError("the question holds half of a surrogate pair") from None
    return messages


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and all(isinstance(item.get(k), str) for k in ("role", "content"))


def _gold(value: Any) -> str:
    if isinstance(value, dict):
        if value.get("ground_truth") is None:
            raise ShapeError("the answer has no ground_truth")
        value = value["ground_truth"]
    if isinstance(value, float):
        value = value.exact if isinstance(value, WrittenFloat) else Decimal(repr(value))
    if isinstance(value, Decimal) and value.is_finite() and abs(value.adjusted()) < 1000:
        return format(value, "f")
    if isinstance(value, bool) or not isinstance(value, int | str):
        raise ShapeError(f"the answer must be text or a number, not {value!r:.80}")
    text = str(value).strip()
    if worked := _GSM8K_ANSWER.search(text):
        text = worked[1]
    if not text:
        raise ShapeError("the answer is empty")
    return text

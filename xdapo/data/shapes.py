"""Finds the question and the gold answer in a row."""

import ast
import json
import re
from functools import lru_cache
from typing import Any, NamedTuple

from xdapo.config import Source
from xdapo.data.golds import gold_text, is_no_answer, is_prose, is_worked_out, stated_result
from xdapo.data.rows import Row, RowError, WrittenFloat, check_nesting
from xdapo.types import Messages

_QUESTIONS = ("prompt", "messages", "question", "problem", "instruction", "input", "text")
_REWARDS = ("reward_model", "reward_spec")  # verl and XTuner; SkyRL
_WORKED = ("solution", "output")  # MATH; Alpaca
_ANSWERS = (
    *("reward_model", "answer", "ground_truth", "reward_spec"),
    *(f"{name}.ground_truth" for name in _REWARDS),  # flattened for a table
    *("final_answer", *_WORKED),
)
_BESIDE_INSTRUCTION = ("input", "system", "history")

_WRITTEN_MESSAGES = re.compile(r"""\[\s*\{\s*['"](?:role|content)['"]""")
_WRITTEN_OBJECT = re.compile(r"""\{\s*['"]""")
_LONGEST_LITERAL = 1_000_000  # characters; Python's parser takes far more memory than its input


class Parts(NamedTuple):
    messages: Messages
    answer: str  # "" where the row has none
    columns: Row
    is_goldless: bool  # the answer is missing, or is prose that states no result


@lru_cache(maxsize=256)
def plain_name(name: str) -> str:
    return "_".join(name.lower().split())


class Shape:
    """Which columns of a source's rows hold the question and the answer."""

    def __init__(self, source: Source) -> None:
        self._source = source
        question, answer = source.question_column, source.answer_column
        self._questions = (plain_name(question),) if question else _QUESTIONS
        self._answers = (plain_name(answer),) if answer else _ANSWERS
        self.wanted_question = _wanted(self._questions, "question_column")
        self.used: dict[tuple[str, str | None], None] = {}  # the pairs of columns, in order

    def question_in(self, row: Row) -> str | None:
        return _find(row, self._questions)[0]

    def answer_in(self, row: Row) -> str | None:
        return _find(row, self._answers)[0]

    def may_read(self, column: str) -> bool:
        """Whether it can bear on a row's messages or answer."""
        names = (*self._questions, *self._answers, *_BESIDE_INSTRUCTION)
        return any(plain_name(column) in (name, name.partition(".")[0]) for name in names)

    def split(self, row: Row) -> Parts:
        question, asked = _find(row, self._questions, must_agree=True)
        if question is None:
            raise RowError(f"no value in {self.wanted_question}; it has {_listed(row)}")
        if plain_name(question) == "instruction" and not self._source.question_column:
            asked = _alpaca(asked, row)
        messages = _messages(asked)
        answer, gold = self._answer(row)
        self.used[question, answer] = None
        is_worked = plain_name(answer or "") in _WORKED or bool(self._source.answer_column)
        if is_worked or (plain_name(answer or "") == "answer" and is_worked_out(gold)):
            result = stated_result(gold)
            is_worked, gold = is_worked or result != gold, result
        columns = {
            "data_source" if plain_name(name) == "data_source" else name: value
            for name, value in row.items()
            if name != question and (is_worked or name != answer)  # a judger may want the whole
        }
        if self._source.data_source:
            columns["data_source"] = self._source.data_source
        return Parts(messages, gold, columns, is_no_answer(gold) or (is_worked and is_prose(gold)))

    def _answer(self, row: Row) -> tuple[str | None, str]:
        column, value = _find(row, self._answers, must_agree=True)
        try:
            if column is None:
                wanted = _wanted(self._answers, "answer_column")
                raise RowError(f"no value in {wanted}; it has {_listed(row)}")
            if plain_name(column) in _REWARDS:
                value = _revived(value)
            if isinstance(value, dict):
                found, value = _find(value, ("ground_truth",))
                if not found:
                    raise RowError("the answer has no ground_truth")
            return column, gold_text(value)
        except RowError as error:
            if self._source.require_answer is False:
                return None, ""
            advice = "If your own judger needs no answer, set require_answer=false"
            raise RowError(f"{error}. {advice}") from None


def _wanted(names: tuple[str, ...], setting: str) -> str:
    if len(names) == 1:
        return f"the column {names[0]}"
    usual = ", ".join(name for name in names if "." not in name)
    return f"any of the columns {usual} ({setting} names another)"


def _listed(row: Row) -> str:
    return f"{', '.join(row):.300}" or "no columns"


def _find(row: Row, wanted: tuple[str, ...], must_agree: bool = False) -> tuple[str | None, Any]:
    """The first of these columns that has a value. `a.b` can also be b within a."""
    names = {plain_name(name): name for name, value in row.items() if value is not None}
    for name in wanted:
        if found := names.get(name):
            if must_agree and len(names) < len(row):
                for other, value in row.items():
                    if plain_name(other) == name and value is not None and value != row[found]:
                        raise RowError(f"the columns {other!r} and {found!r} disagree")
            return found, row[found]
        outer, dot, rest = name.partition(".")
        if dot and outer in names and isinstance(inner := _revived(row[names[outer]]), dict):
            found, value = _find(inner, (rest,), must_agree)
            if found:
                return f"{names[outer]}.{found}", value
    return None, None


def _revived(value: Any, start: re.Pattern[str] = _WRITTEN_OBJECT) -> Any:
    """A list or an object that was saved as text: in JSON, or as pandas prints it."""
    if not isinstance(value, str) or not start.match(value):
        return value
    try:
        try:
            revived = json.loads(value, parse_float=WrittenFloat)
        except ValueError:
            # NumPy parts items by line breaks, which cannot be within a printed string.
            revived = ast.literal_eval(value[:_LONGEST_LITERAL].replace("}\n {", "}, {"))
    except (ValueError, ArithmeticError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise RowError(f"a value looks like JSON, but is not: {value!r:.80}") from None
    check_nesting(revived)
    return revived


def _alpaca(instruction: Any, row: Row) -> Any:
    given, system, history = (_find(row, (name,))[1] for name in _BESIDE_INSTRUCTION)
    if history and history != "[]":
        raise RowError("a history is not read: give the whole conversation as messages")
    if not isinstance(instruction, str):
        return instruction
    if isinstance(given, dict | list):
        raise RowError("the input must be text")
    parts = (str(part) for part in (instruction, given) if part is not None)
    question = {"role": "user", "content": "\n\n".join(part for part in parts if part.strip())}
    return [{"role": "system", "content": system}, question] if system else [question]


def _messages(value: Any) -> Messages:
    value = _revived(value, _WRITTEN_MESSAGES)
    if isinstance(value, str):
        value = [{"role": "user", "content": value}]
    messages = [_message(item) for item in (value if isinstance(value, list) else [None])]
    if not messages or messages[-1]["role"] != "user":
        raise RowError("the last message must be the user's")
    if not messages[-1]["content"].strip():
        raise RowError("the question is empty")
    try:
        "".join(message["content"] for message in messages).encode()
    except UnicodeEncodeError:
        raise RowError("the question holds half of a surrogate pair") from None
    return messages


def _message(item: Any) -> dict[str, str]:
    fields = item if isinstance(item, dict) else {}
    message = {name: fields.get(name) or _find(fields, (name,))[1] for name in ("role", "content")}
    if not all(isinstance(value, str) for value in message.values()):
        raise RowError("the question must be text, or a list of messages with role and content")
    return message

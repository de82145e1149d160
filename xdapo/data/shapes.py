"""Finds the question and the gold answer in a row."""

import ast
import json
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from xdapo.config import Source
from xdapo.data.golds import gold_text, is_no_answer, is_prose, is_worked_out, stated_result
from xdapo.data.rows import Row, RowError, WrittenFloat, check_nesting
from xdapo.types import Messages

_QUESTIONS = ("prompt", "messages", "question", "problem", "instruction", "input", "text")
_REWARDS = ("reward_model", "reward_spec")  # verl and XTuner; SkyRL
_SOLUTIONS = ("solution", "output")  # MATH; Alpaca
_ANSWERS = (
    *("reward_model", "answer", "ground_truth", "reward_spec"),
    *(f"{name}.ground_truth" for name in _REWARDS),  # flattened for a table
    *("final_answer", *_SOLUTIONS),
)
_BESIDE_INSTRUCTION = ("input", "system", "history")

_MESSAGES_AS_TEXT = re.compile(r"""\[\s*\{\s*['"](?:role|content)['"]""")
_OBJECT_AS_TEXT = re.compile(r"""\{\s*['"]""")
_LONGEST_LITERAL = 1_000_000  # characters; Python's parser takes far more memory than its input
_NOT_A_QUESTION = "the question must be text, or a list of messages with role and content"


class ParsedRow(NamedTuple):
    """A row, split into its question, its gold answer and its other columns."""

    messages: Messages
    answer: str  # "" where the row has none
    columns: Row
    is_goldless: bool  # the answer is missing, or is prose that states no result
    parsed_columns: Row  # those that are not among `columns`
    ground_truth: Any  # the answer as verl would pass it
    is_text: bool  # whether the question is plain text, and not messages


@lru_cache(maxsize=256)
def normalize_name(name: str) -> str:
    """Returns a column's name in lower case, with underscores for spaces."""
    return "_".join(name.lower().split())


class RowParser:
    """Finds which columns of a source's rows hold the question and the answer, and reads them."""

    def __init__(self, source: Source) -> None:
        self._source = source
        question, answer = source.question_column, source.answer_column
        self._questions = (normalize_name(question),) if question else _QUESTIONS
        self._answers = (normalize_name(answer),) if answer else _ANSWERS
        self.wanted_question = _describe_columns(self._questions, "question_column")  # for errors
        self.used: dict[tuple[str, str | None], None] = {}  # an ordered set of (question, answer)

    def question_in(self, row: Row) -> str | None:
        """Returns the name of the column that holds the row's question, if one does."""
        return _find(row, self._questions)[0]

    def answer_in(self, row: Row) -> str | None:
        """Returns the name of the column that holds the row's answer, if one does."""
        return _find(row, self._answers)[0]

    def may_read(self, column: str) -> bool:
        """Returns whether a column of this name can affect a row's messages or answer."""
        names = (*self._questions, *self._answers, *_BESIDE_INSTRUCTION)
        return any(normalize_name(column) in (name, name.partition(".")[0]) for name in names)

    def parse(self, row: Row) -> ParsedRow:
        """Splits a row, or raises `RowError` if it lacks a question or a required answer."""
        question_column, question = _find(row, self._questions, must_agree=True)
        if question_column is None:
            raise RowError(f"no value in {self.wanted_question}; it has {_column_names(row)}")
        if normalize_name(question_column) == "instruction" and not self._source.question_column:
            question = _alpaca_messages(question, row)
        messages = _messages(question)

        answer_column, gold = self._answer(row)
        self.used[question_column, answer_column] = None
        answer_name = normalize_name(answer_column or "")
        is_solution = answer_name in _SOLUTIONS or bool(self._source.answer_column)
        if is_solution or (answer_name == "answer" and is_worked_out(gold)):
            result = stated_result(gold)
            is_solution = is_solution or result != gold
            gold = result

        # A solution stays among the columns, since a judger may want the whole of it.
        columns = {
            "data_source" if normalize_name(name) == "data_source" else name: value
            for name, value in row.items()
            if name != question_column and (is_solution or name != answer_column)
        }
        if self._source.data_source:
            columns["data_source"] = self._source.data_source
        is_goldless = is_no_answer(gold) or (is_solution and is_prose(gold))
        parsed = {name: row[name] for name in (question_column, answer_column) if name in row}
        is_text = isinstance(question, str) and not _MESSAGES_AS_TEXT.match(question)
        return ParsedRow(
            messages, gold, columns, is_goldless, parsed, self._ground_truth(row, gold), is_text
        )

    def _ground_truth(self, row: Row, gold: str) -> Any:
        """Returns verl's column as it was read, and any other answer as text if it has a text."""
        column, value = _find(row, self._answers)
        name = normalize_name(column or "")
        if name in _REWARDS:
            with suppress(RowError):
                value = _parse_json_text(value)
            return _find(value, ("ground_truth",))[1] if isinstance(value, dict) else value
        return value if name.endswith("ground_truth") or not gold else gold

    def _answer(self, row: Row) -> tuple[str | None, str]:
        """Returns the answer's column and text; (None, "") if it is absent and not required."""
        column, value = _find(row, self._answers, must_agree=True)
        try:
            if column is None:
                wanted = _describe_columns(self._answers, "answer_column")
                raise RowError(f"no value in {wanted}; it has {_column_names(row)}")
            if normalize_name(column) in _REWARDS:
                value = _parse_json_text(value)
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


def _describe_columns(names: tuple[str, ...], setting: str) -> str:
    if len(names) == 1:
        return f"the column {names[0]}"
    usual = ", ".join(name for name in names if "." not in name)
    return f"any of the columns {usual} ({setting} names another)"


def _column_names(row: Row) -> str:
    return f"{', '.join(row):.300}" or "no columns"


def _find(row: Row, wanted: tuple[str, ...], must_agree: bool = False) -> tuple[str | None, Any]:
    """Returns the name and value of the first `wanted` column that has a value.

    `a.b` can also be b within a. With `must_agree`, two spellings of that name must hold one value.
    """
    names = {normalize_name(name): name for name, value in row.items() if value is not None}
    for name in wanted:
        if found := names.get(name):
            if must_agree and len(names) < len(row):
                for other, value in row.items():
                    if normalize_name(other) == name and value is not None and value != row[found]:
                        raise RowError(f"the columns {other!r} and {found!r} disagree")
            return found, row[found]
        outer, dot, rest = name.partition(".")
        if (
            dot
            and outer in names
            and isinstance(inner := _parse_json_text(row[names[outer]]), dict)
        ):
            found, value = _find(inner, (rest,), must_agree)
            if found:
                return f"{names[outer]}.{found}", value
    return None, None


def _parse_json_text(value: Any, start: re.Pattern[str] = _OBJECT_AS_TEXT) -> Any:
    """Parses a list or an object saved as JSON or as pandas prints it. Other values stay."""
    if not isinstance(value, str) or not start.match(value):
        return value
    try:
        try:
            parsed = json.loads(value, parse_float=WrittenFloat)
        except ValueError:
            # NumPy separates items by line breaks, which cannot be within a printed string.
            parsed = ast.literal_eval(value[:_LONGEST_LITERAL].replace("}\n {", "}, {"))
    except (ValueError, ArithmeticError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise RowError(f"a value looks like JSON, but is not: {value!r:.80}") from None
    check_nesting(parsed)
    return parsed


def _alpaca_messages(instruction: Any, row: Row) -> Any:
    """Returns the messages of an Alpaca row: its system, and its instruction with its input."""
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
    """Returns a question, given as text or as a chat, as messages that end with the user's."""
    value = _parse_json_text(value, _MESSAGES_AS_TEXT)
    if isinstance(value, str):
        value = [{"role": "user", "content": value}]
    if not isinstance(value, list):
        raise RowError(_NOT_A_QUESTION)
    messages = [_message(item) for item in value]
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
        raise RowError(_NOT_A_QUESTION)
    return message

"""Finds the question and the gold answer in a row."""

from contextlib import suppress
from copy import deepcopy
from typing import Any, NamedTuple

from xdapo.config import Source
from xdapo.data.columns import find_column, normalize_name, parse_json_text
from xdapo.data.golds import (
    NoAnswerError,
    gold_text,
    is_no_answer,
    is_prose,
    is_worked_out,
    read_golds,
    stated_result,
)
from xdapo.data.messages import NoQuestionError, is_message, is_plain_text, read_messages
from xdapo.data.rows import Row, RowError
from xdapo.types import Messages
from xdapo.user_code.errors import UserCodeError

_QUESTIONS = (
    *("prompt", "messages", "question", "problem", "instruction", "input", "text"),
    *("conversations", "conversation"),  # ShareGPT
)
_REWARDS = ("reward_model", "reward_spec")  # verl and XTuner; SkyRL
_SOLUTIONS = ("solution", "output")  # MATH; Alpaca
_ANSWERS = (
    *("reward_model", "answer", "ground_truth", "reward_spec"),
    *(f"{name}.ground_truth" for name in _REWARDS),  # flattened for a table
    *("final_answer", *_SOLUTIONS),
)
_BESIDE_INSTRUCTION = ("input", "system", "history")


class ParsedRow(NamedTuple):
    """A row, split into its question, its gold answer and its other columns."""

    messages: Messages  # none where an episode has no question
    answer: str  # "" where the row has none
    answers: tuple[str, ...]  # the items, where the answer is a list of several right ones
    columns: Row
    is_goldless: bool  # the answer is missing, or is prose that states no result
    parsed_columns: Row  # those that the question and the answer came from
    ground_truth: Any  # the answer as verl would pass it
    is_text: bool  # whether the question is plain text, and not messages
    question_column: str | None


class RowParser:
    """Finds which columns of a source's rows hold the question and the answer, and reads them.

    Rows that `are_episodes` need neither. `is_legacy` keeps the misreadings of a stored run.
    """

    def __init__(self, source: Source, are_episodes: bool = False, is_legacy: bool = False) -> None:
        self._source, self._are_episodes, self.is_legacy = source, are_episodes, is_legacy
        question, answer = source.question_column, source.answer_column
        self._questions = (normalize_name(question),) if question else _QUESTIONS
        self._answers = (normalize_name(answer),) if answer else _ANSWERS
        names = (*self._questions, *self._answers, *_BESIDE_INSTRUCTION)
        self._read_columns = {*names, *(name.partition(".")[0] for name in names)}
        self._needs_answer = source.require_answer
        if self._needs_answer is None:
            self._needs_answer = bool(answer) or not are_episodes
        self.needs_question_column = bool(question) or not (source.prompt or are_episodes)
        self.wanted_question = _describe_columns(self._questions, "question_column")  # for errors
        self.used: dict[tuple[str | None, str | None], None] = {}  # ordered; (question, answer)

    def question_in(self, row: Row) -> str | None:
        """Returns the name of the column that holds the row's question, if one does."""
        return find_column(row, self._questions)[0]

    def answer_in(self, row: Row) -> str | None:
        """Returns the name of the column that holds the row's answer, if one does."""
        return find_column(row, self._answers)[0]

    def is_row(self, value: Row) -> bool:
        """Returns whether an object has one question, as opposed to a whole column of them."""
        question = find_column(value, self._questions)[1]
        if isinstance(question, list):
            return any(map(is_message, question[:1]))
        return isinstance(question, str)

    def may_be_row(self, value: Any) -> bool:
        """Returns whether a list that begins with this value can be the list of rows."""
        if not isinstance(value, dict):
            return False
        return not self.needs_question_column or self.question_in(value) is not None

    def rank_header(self, names: list[str]) -> int:
        """Returns how many of the question and the answer these columns have; 0 if too few."""
        row = dict.fromkeys(names, "")
        return (
            bool(self.question_in(row)) + bool(self.answer_in(row)) if self.may_be_row(row) else 0
        )

    def may_read(self, column: str) -> bool:
        """Returns whether a column of this name can affect a row's messages or answer."""
        return normalize_name(column) in self._read_columns

    def parse(self, row: Row) -> ParsedRow:
        """Splits a row, or raises `NoQuestionError` or `NoAnswerError` if it lacks one."""
        question_column, question, messages = None, None, []
        try:
            question_column, question = self._question(row)
            messages = read_messages(question, self.is_legacy)
        except NoQuestionError:
            if not self._are_episodes or self._source.question_column:
                raise
            question_column = None

        answer_column, gold, answers = self._answer(row)
        self.used["data.prompt" if self._source.prompt else question_column, answer_column] = None
        answer_name = normalize_name(answer_column or "")
        is_solution = answer_name in _SOLUTIONS or bool(self._source.answer_column)
        if not answers and (is_solution or (answer_name == "answer" and is_worked_out(gold))):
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
        return ParsedRow(
            messages,
            gold,
            answers,
            columns,
            all(is_no_answer(g) or (is_solution and is_prose(g)) for g in answers or [gold]),
            {name: row[name] for name in (question_column, answer_column) if name in row},
            self._ground_truth(row, gold, answers),
            is_plain_text(question, self.is_legacy),
            question_column,
        )

    def _question(self, row: Row) -> tuple[str | None, Any]:
        """Returns the question's column, which `data.prompt` has none of, and its value."""
        if self._source.prompt:
            try:
                question = self._source.prompt(deepcopy(row))
            except (Exception, SystemExit) as error:
                cause = f"data.prompt failed with {UserCodeError.of(error)}"
                raise RowError(f"{cause}; the row has {_column_names(row)}") from None
            if question is None and self._are_episodes:
                return None, ""
            if not isinstance(question, str | list):
                raise RowError(f"data.prompt must return text or messages, not {question!r:.80}")
            return None, question
        column, question = find_column(row, self._questions, must_agree=True)
        is_state = self._are_episodes and question and not self.is_row(row)  # as `input: [3, 5]`
        if column is None or is_state:
            raise NoQuestionError(
                f"no value in {self.wanted_question}; it has {_column_names(row)}"
            )
        if normalize_name(column) == "instruction" and not self._source.question_column:
            question = _alpaca_messages(question, row)
        return column, question

    def _ground_truth(self, row: Row, gold: str, answers: tuple[str, ...]) -> Any:
        """Returns verl's column as it was read, and any other answer as text if it has one text."""
        column, value = find_column(row, self._answers)
        name = normalize_name(column or "")
        if name in _REWARDS:
            with suppress(RowError):
                value = parse_json_text(value)
            return find_column(value, ("ground_truth",))[1] if isinstance(value, dict) else value
        return value if name.endswith("ground_truth") or answers or not gold else gold

    def _answer(self, row: Row) -> tuple[str | None, str, tuple[str, ...]]:
        """Returns the answer's column, its text, and its items if it lists several."""
        column, value = find_column(row, self._answers, must_agree=True)
        try:
            if column is None:
                wanted = _describe_columns(self._answers, "answer_column")
                raise NoAnswerError(f"no value in {wanted}; it has {_column_names(row)}")
            if normalize_name(column) in _REWARDS:
                value = parse_json_text(value)
            if isinstance(value, dict):
                found, inner = find_column(value, ("ground_truth",))
                if not found:
                    kind = NoAnswerError if "ground_truth" in value else RowError
                    raise kind("the answer has no ground_truth")
                value = inner
            if self._source.require_answer is False and not isinstance(value, str):
                return column, gold_text(value), ()  # a list is then data for the user's judger
            if self.is_legacy and isinstance(value, str):
                return column, gold_text(value), ()
            return column, *read_golds(value)
        except RowError as error:
            if not self._needs_answer:
                return None, "", ()
            kind = RowError if self._source.require_answer else type(error)
            advice = "If your own judger needs no answer, set require_answer=false"
            raise kind(f"{error}. {advice}") from None


def _describe_columns(names: tuple[str, ...], setting: str) -> str:
    if len(names) == 1:
        return f"the column {names[0]}"
    usual = ", ".join(name for name in names if "." not in name)
    return f"any of the columns {usual} ({setting} names another)"


def _column_names(row: Row) -> str:
    return f"{', '.join(row):.300}" or "no columns"


def _alpaca_messages(instruction: Any, row: Row) -> Any:
    """Returns the messages of an Alpaca row: its system, and its instruction with its input."""
    given, system, history = (find_column(row, (name,))[1] for name in _BESIDE_INSTRUCTION)
    if history and history != "[]":
        raise RowError("a history is not read: give the whole conversation as messages")
    if not isinstance(instruction, str):
        return instruction
    if isinstance(given, dict | list):
        raise RowError("the input must be text")
    parts = (str(part) for part in (instruction, given) if part is not None)
    question = {"role": "user", "content": "\n\n".join(part for part in parts if part.strip())}
    return [{"role": "system", "content": system}, question] if system else [question]

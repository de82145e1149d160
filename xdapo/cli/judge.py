"""judge a file of responses against their golds"""

import asyncio
import json
import logging
import sys
from argparse import ArgumentParser, Namespace
from collections import deque
from collections.abc import Coroutine, Iterator
from contextlib import redirect_stdout
from functools import lru_cache
from pathlib import Path
from typing import TextIO

from xdapo.cli.common import until_the_reader_leaves
from xdapo.config import MathJudger, Source
from xdapo.config.loading import load_experiment
from xdapo.data.files import naming_file_in_errors, read_rows
from xdapo.data.golds import read_golds
from xdapo.data.rows import Row, RowError
from xdapo.data.shapes import RowParser
from xdapo.errors import InputError
from xdapo.judge.judgers import build_judger
from xdapo.judge.protocol import Judger, Response
from xdapo.judge.scorer import error_text
from xdapo.types import Messages, Problem
from xdapo.user_code.watchdog import guarding_user_code

# How far judging runs ahead of the first row that has no verdict yet.
_AHEAD_ROWS = 20_000
_AHEAD_CHARACTERS = 1 << 24
_ROWS_PER_TURN = 64  # read between two turns of the event loop
_QUESTIONS = ("question", "problem", "prompt")

log = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="rows with gold, response and perhaps question")
    parser.add_argument("--question", help="the question of the rows that have none")
    parser.add_argument("--config", type=Path, help="use its judger, not the default math judger")


def run(arguments: Namespace) -> None:
    results = sys.stdout
    # Whatever a config or its judger prints is not a result.
    with until_the_reader_leaves(), redirect_stdout(sys.stderr):
        config = load_experiment(arguments.config).judger if arguments.config else MathJudger()
        if config is None:
            raise InputError(f"{arguments.config} has judger=None, so there is nothing to try")
        with guarding_user_code(logs=None):
            judger = build_judger(config)
            asyncio.run(_judge_file(arguments.file, arguments.question, judger, results))


async def _judge_file(path: Path, question: str | None, judger: Judger, results: TextIO) -> None:
    printer = _OrderedPrinter(results)
    try:
        try:
            for response, problem in _read_cases(path, question, judger):
                await printer.add(_judge_row(judger, response, problem), len(response))
        except InputError:
            await printer.finish()  # the rows before a bad one still get their lines
            raise
        await printer.finish()
    finally:
        await printer.cancel()
        await judger.close()
    if not printer.rows:
        raise InputError(f"{path} holds no rows")
    log.info("%d rows: %d right, %d errors", printer.rows, printer.right, printer.errors)


class _OrderedPrinter:
    """Judges many rows at once, and prints their lines in the file's order."""

    def __init__(self, results: TextIO) -> None:
        self._results = results
        self._pending: deque[tuple[asyncio.Task[Row], int]] = deque()
        self._characters = 0
        self.rows = self.right = self.errors = 0

    async def add(self, line: Coroutine[None, None, Row], characters: int) -> None:
        """Starts judging a row, and waits if judging has run too far ahead of printing."""
        self._pending.append((asyncio.create_task(line), characters))
        self._characters += characters
        self.rows += 1
        if self.rows % _ROWS_PER_TURN == 0:
            await asyncio.sleep(0)
            self._print_finished()
        while len(self._pending) >= _AHEAD_ROWS or self._characters > _AHEAD_CHARACTERS:
            await self._wait_for_first()

    async def finish(self) -> None:
        while self._pending:
            await self._wait_for_first()

    async def cancel(self) -> None:
        tasks = [task for task, _ in self._pending]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _wait_for_first(self) -> None:
        await self._pending[0][0]
        self._print_finished()

    def _print_finished(self) -> None:
        lines = []
        while self._pending and self._pending[0][0].done():
            task, characters = self._pending.popleft()
            line = task.result()
            self._characters -= characters
            self.right += bool(line["correct"])
            self.errors += bool(line["error"])
            lines.append(json.dumps(line) + "\n")
        print("".join(lines), end="", file=self._results, flush=True)


def _read_cases(path: Path, question: str | None, judger: Judger) -> Iterator[tuple[str, Problem]]:
    """Yields each row's response and problem, then warns of what could not be read."""
    unreadable: list[int] = []
    questions = _QuestionReader(path, question)
    source = Source(path, question_column="response", answer_column="gold")
    with naming_file_in_errors(str(path)):
        for number, row in read_rows(path, source, RowParser(source), with_repeats=True):
            assert isinstance(row, dict)
            try:
                response, problem = _parse_case(number, row, questions.read(number, row))
                if not judger.accepts(problem):
                    unreadable.append(number)
            except (RowError, InputError) as error:
                raise RowError(str(error), number) from None
            yield response, problem
    if unreadable:
        notice = "%s: the judger cannot read %d golds, which training would drop (first: row %d)"
        log.warning(notice, path, len(unreadable), unreadable[0])
    if questions.unread:
        notice = "%s: %d rows were judged without their question (first: %s)"
        log.warning(notice, path, len(questions.unread), questions.unread[0])


class _QuestionReader:
    """Reads a row's question as training would: text, or a list of messages."""

    def __init__(self, path: Path, default: str | None) -> None:
        self._parser = RowParser(Source(path, question_column="question", answer_column="gold"))
        self._default = [{"role": "user", "content": default}] if default else []
        self.unread: list[str] = []  # no error, since a user's judger may have a use for the column

    def read(self, number: int, row: Row) -> Messages:
        """Returns the messages of the row's question, or the default if it has none."""
        values = (row[name] for name in _question_columns(tuple(row)))
        question = next((value for value in values if value not in (None, "")), None)
        if question is None:
            return self._default
        try:
            return self._parser.parse({"question": question, "gold": "0"}).messages
        except RowError as error:
            self.unread.append(f"row {number}, {error}")
            return []


@lru_cache(maxsize=16)
def _question_columns(columns: tuple[str, ...]) -> list[str]:
    """Returns the columns that may hold the question, the likeliest first."""
    return [name for wanted in _QUESTIONS for name in columns if name.strip().lower() == wanted]


def _parse_case(number: int, row: Row, messages: Messages) -> tuple[str, Problem]:
    gold_column, response_column = _column_names(tuple(row))
    gold, response = row.pop(gold_column), row.pop(response_column)
    if not isinstance(response, str):
        raise RowError(f"the response must be text, not {response!r:.80}")
    text, answers = read_golds(gold)
    return response, Problem(str(number), messages, text, row, ground_truth=text, answers=answers)


@lru_cache(maxsize=16)
def _column_names(columns: tuple[str, ...]) -> list[str]:
    """Returns the names of the gold and response columns, in whatever case they are written."""
    found = []
    for wanted in ("gold", "response"):
        names = [name for name in columns if name.strip().lower() == wanted]
        if len(names) != 1:
            listed = ", ".join(map(repr, columns)) or "none"
            raise RowError(f"it needs one column named {wanted}; its columns are {listed:.200}")
        found += names
    return found


async def _judge_row(judger: Judger, response: str, problem: Problem) -> Row:
    """Returns the line to print for one response. A judger's exception becomes its `error`."""
    line: Row = {"answer": None, "correct": None, "error": None}
    [verdict] = await judger.score([Response(response)], problem)
    if isinstance(verdict, Exception):
        return line | {"error": error_text(verdict), "reward": None, "parts": {}}
    line |= {"answer": verdict.answer, "correct": verdict.correct}
    return line | {"reward": verdict.reward, "parts": dict(verdict.parts)}

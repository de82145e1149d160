"""Reads a source into problems."""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self
from unicodedata import normalize

from xdapo.config import Data, Experiment, Source
from xdapo.config.in_memory import InMemoryData
from xdapo.data.demo import demo_rows
from xdapo.data.files import naming_file_in_errors, read_rows, suffix
from xdapo.data.golds import NoAnswerError, same_gold
from xdapo.data.locate import locate
from xdapo.data.memory_rows import memory_rows
from xdapo.data.messages import NoQuestionError, with_template
from xdapo.data.resting import ATTEMPTS, PASS_RATE
from xdapo.data.row_checks import RowChecks
from xdapo.data.rows import NoHeaderError, Row, RowError, Rows
from xdapo.data.shapes import ParsedRow, RowParser
from xdapo.errors import InputError
from xdapo.types import Messages, Problem

DEMO = "demo"
_MOST_EMPTY = {"answer": 0.5, "question": 0.01}  # the fraction of a file that may lack one
IF_ROWS_DIFFER = (
    "If other columns tell the rows apart, put those into the question with data.prompt, or keep "
    "every row with data.dedupe=false"
)

log = logging.getLogger(__name__)


class ReadOptions(NamedTuple):
    """What decides how rows are read, beside the `data` section."""

    are_episodes: bool = False  # rows need no question or answer, and are never merged
    is_legacy: bool = False  # a stored run keeps the misreadings of the release that began it
    needs_answers: bool = True  # False where no judger would read them

    @classmethod
    def of(cls, experiment: Experiment, is_legacy: bool) -> Self:
        return cls(experiment.has_episodes, is_legacy, experiment.has_rewards)


@dataclass
class SourceCounts:
    """Counts what became of a source's rows. `distinct` less the counts below it is used."""

    files: int = 0
    rows: int = 0
    empty: int = 0  # rows with no question or no answer
    distinct: int = 0
    conflicts: int = 0
    beyond_limit: int = 0
    in_earlier_source: int = 0
    too_long: int = 0
    unreadable_golds: int = 0
    overlap: int = 0  # with the evaluation sources
    held_out: int = 0


@dataclass
class LoadedSource:
    """A source that has been read: the problems that are left of it, and counts of the others."""

    source: Source
    options: ReadOptions
    problems: list[Problem] = field(default_factory=list)
    counts: SourceCounts = field(default_factory=SourceCounts)
    columns: list[tuple[str | None, str | None]] = field(default_factory=list)  # question, answer
    questions: dict[str, str] = field(default_factory=dict)  # by id, before any template
    disputed: set[str] = field(default_factory=set)  # the ids of the conflicts
    goldless: set[str] = field(default_factory=set)  # ids with no answer, or with prose for one

    def drop(self, ids: set[str]) -> int:
        """Drops the problems with these ids, and returns how many there were."""
        before = len(self.problems)
        self.problems = [problem for problem in self.problems if problem.id not in ids]
        return before - len(self.problems)


def read_problems(
    source: str | Source,
    config: Data,
    *,
    held_out: bool = False,
    options: ReadOptions | None = None,
) -> list[Problem]:
    """Returns the problems of one source, which takes its unset settings from `config`."""
    source = config.with_defaults(source)
    return read_source(source, config, held_out=held_out, options=options).problems


def read_source(
    source: Source,
    config: Data,
    *,
    held_out: bool,
    options: ReadOptions | None = None,
    copies: Counter[str] | None = None,
) -> LoadedSource:
    """Reads a source's problems in file order. Repeats are merged, or dropped if they disagree.

    `held_out` means that it is for evaluation, which decides the default split and has no limit.
    `copies` counts the rows that pooled sources have had, so that unmerged ones get distinct ids.
    """
    loaded = LoadedSource(source, options or ReadOptions())
    merges = config.dedupe and not loaded.options.are_episodes
    compares_answers = loaded.options.needs_answers
    counts, first_conflict = loaded.counts, ""
    copies = Counter() if copies is None else copies
    problems: dict[str, Problem] = {}
    for place, row in _parsed_rows(loaded, held_out, merges):
        problem_id = _hash_question(row.messages)
        if not merges:
            key = row_key(problem_id, row.answer, row.columns)
            copies[key] += 1
            problem_id += f"-{_hash([key, copies[key]])}"
        if problem_id not in problems:
            problems[problem_id] = _make_problem(problem_id, row, config)
            loaded.questions[problem_id] = Problem("", row.messages, "").question
            if row.is_goldless:
                loaded.goldless.add(problem_id)
        elif compares_answers and not same_gold(problems[problem_id].answer, row.answer):
            loaded.disputed.add(problem_id)
            first_conflict = first_conflict or place
    loaded.problems = list(problems.values())
    counts.distinct, counts.conflicts = len(problems), loaded.drop(loaded.disputed)
    _report_repeats(loaded, first_conflict)
    if listed := sum(bool(problem.answers) for problem in loaded.problems):
        log.info("%s: %d answers are lists, and any of their items is right", source.name, listed)
    if config.limit and not held_out:
        counts.beyond_limit = loaded.drop({p.id for p in loaded.problems[config.limit :]})
    return loaded


def _report_repeats(loaded: LoadedSource, first_conflict: str) -> None:
    name, counts = loaded.source.name, loaded.counts
    rows = counts.rows - counts.empty
    conflicts = f"whose repeats disagree on the answer (the first at {first_conflict})"
    if not loaded.problems:
        cause = f" but those {conflicts}. {IF_ROWS_DIFFER}" if counts.conflicts else ""
        raise InputError(f"{name} holds no problems{cause}")
    if counts.conflicts:
        log.warning("%s: dropped %d problems %s", name, counts.conflicts, conflicts)
    merged = f"{name}: {rows} rows hold {counts.distinct} distinct problems"
    if len(loaded.problems) < rows / 2:
        log.warning("%s, since most repeat a question. %s", merged, IF_ROWS_DIFFER)
    elif rows > counts.distinct:
        log.info("%s", merged)


def _parsed_rows(
    loaded: LoadedSource, held_out: bool, merges: bool
) -> Iterator[tuple[str, ParsedRow]]:
    """Yields the place and the content of each row that has a question and an answer."""
    source, counts = loaded.source, loaded.counts
    are_episodes, is_legacy, needs_answers = loaded.options
    if not needs_answers and source.require_answer is None:
        source = source.replace(require_answer=False)
    parser = RowParser(source, are_episodes, is_legacy)
    checks = RowChecks(source, are_episodes, is_legacy)
    files = _files(source, parser, held_out, with_repeats=bool(source.prompt) or not merges)
    for name, rows in files:
        of_file = "" if name == str(source.path) else f" of {name}"
        empty, total = _EmptyRows(), 0
        with naming_file_in_errors(name):
            for number, row in _unless_notes(rows, name, len(files)):
                if isinstance(row, list):  # repeats of the rows with these numbers
                    total += len(row)
                    empty.add_repeats(row)
                    continue
                total += 1
                place = f"row {number}{of_file}"
                try:
                    parsed = parser.parse(row)
                    if not (needs_answers or source.prompt):
                        parsed = _without_final_reply(parsed)
                    checks.check(row, parsed, place)
                except (NoQuestionError, NoAnswerError) as error:
                    empty.add(number, row, error)
                except RowError as error:
                    raise RowError(str(error), number) from None
                else:
                    yield place, parsed
            counts.empty += empty.report(name, total)
        counts.files, counts.rows = counts.files + bool(total), counts.rows + total
    loaded.columns = list(parser.used)
    checks.warn()


def _without_final_reply(row: ParsedRow) -> ParsedRow:
    """Leaves out the reply that ends a row of chat data, since the model is to write its own."""
    has_reply = len(row.messages) > 1 and row.messages[-1]["role"] == "assistant"
    return row._replace(messages=row.messages[:-1]) if has_reply else row


class _EmptyRows:
    """Counts a file's rows that lack an answer or a question. Too many show a wrong column."""

    def __init__(self) -> None:
        self._lacks: dict[int, str] = {}  # by a row's number
        self._counts: Counter[str] = Counter()
        self._first: dict[str, tuple[str, int]] = {}  # the cause and the row

    def add(self, number: int, row: Row, error: RowError) -> None:
        is_blank = all(value in (None, "") for value in row.values())
        lack = "answer" if is_blank or isinstance(error, NoAnswerError) else "question"
        self._lacks[number] = lack
        self._counts[lack] += 1
        self._first.setdefault(lack, (str(error), number))

    def add_repeats(self, firsts: list[int]) -> None:
        self._counts.update(filter(None, map(self._lacks.get, firsts)))

    def report(self, file: str, total: int) -> int:
        """Returns their number after warning of them, or raises `RowError` if they are too many."""
        for lack, count in self._counts.items():
            (cause, row), share = self._first[lack], f"{count} of {total} rows"
            if count > total * _MOST_EMPTY[lack]:
                raise RowError(f"{cause} ({share} have no {lack})" if count > 1 else cause, row)
            log.warning(
                "%s: dropped %s that have no %s (row %d: %s)", file, share, lack, row, cause
            )
        return self._counts.total()


def _unless_notes(rows: Rows, name: str, files: int) -> Rows:
    """Yields a file's rows. It must have some, unless it is a workbook of notes beside the data."""
    try:
        if (first := next(rows, None)) is None:  # also one file of many: its export may have failed
            raise InputError(f"{name} holds no problems")
        yield first
        yield from rows
    except NoHeaderError as error:
        if files == 1 or suffix(name) != ".xlsx":
            raise
        log.warning("%s is not read: %s", name, error)


def _files(
    source: Source, parser: RowParser, held_out: bool, with_repeats: bool
) -> list[tuple[str, Rows]]:
    """Returns the name and the rows of each file. The demo and data in memory count as one file."""
    if isinstance(data := source.path, InMemoryData):
        return [memory_rows(data, source, parser, held_out=held_out, with_repeats=with_repeats)]
    if source.path != DEMO:
        files = locate(source, held_out=held_out, is_legacy=parser.is_legacy)
        return [(f.name, read_rows(f.path, source, parser, f.key, with_repeats)) for f in files]
    if source.split or source.subset:
        raise InputError("the demo has no split or subset to choose")
    return [(DEMO, enumerate(demo_rows(held_out=held_out), start=1))]


def _make_problem(problem_id: str, row: ParsedRow, config: Data) -> Problem:
    is_plain = row.is_text and ("prompt" in row.parsed_columns or config.chat_template is None)
    messages = with_template(row.messages, config.template)
    if config.system is not None:
        turns = [message for message in messages if message["role"] != "system"]
        messages = [{"role": "system", "content": config.system}, *turns]
    return Problem(
        problem_id,
        messages,
        row.answer,
        row.columns,
        parsed_columns=row.parsed_columns,
        ground_truth=row.ground_truth,
        is_chat=not (is_plain and row.messages),
        answers=row.answers,
    )


def question_id(problem: Problem) -> str:
    """Returns the part of an id that problems with one question share, if they were not merged."""
    return problem.id.partition("-")[0]


def _hash_question(messages: Messages) -> str:
    """Returns a hash of the question alone, so that it is the same however a file was saved."""
    turns = []
    for message in messages:
        text = normalize("NFC", message["content"]).replace("\xa0", " ").strip()
        calls = [message["tool_calls"]] if "tool_calls" in message else []
        turns.append([message["role"], text, *calls])
    return _hash(turns)


def row_key(question: str, answer: str, columns: Mapping[str, Any]) -> str:
    """Returns a hash of all that a row holds, given the id of its question."""
    if ATTEMPTS in columns:  # a rated row keeps its id, and so its side of the held-out split
        columns = {k: v for k, v in columns.items() if k not in (PASS_RATE, ATTEMPTS)}
    return _hash([question, answer, format_independent(columns)])


def _hash(value: Any) -> str:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=8).hexdigest()


def format_independent(value: Any) -> Any:
    """Returns a value as text with no empty fields: CSV has only text, and parquet adds nulls."""
    if isinstance(value, Mapping):
        return {
            str(k): format_independent(v) for k, v in value.items() if v is not None and v != ""
        }
    if isinstance(value, list | tuple):
        return [format_independent(item) for item in value]
    return str(value)

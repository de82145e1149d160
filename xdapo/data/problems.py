"""Reads a source into distinct problems."""

import hashlib
import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from unicodedata import normalize

from xdapo.config import Data, Source
from xdapo.config.in_memory import InMemoryData
from xdapo.data.demo import demo_rows
from xdapo.data.files import naming_file_in_errors, read_rows
from xdapo.data.golds import same_gold
from xdapo.data.locate import locate
from xdapo.data.memory_rows import memory_rows
from xdapo.data.rows import RowError, Rows
from xdapo.data.shapes import ParsedRow, RowParser
from xdapo.errors import InputError
from xdapo.types import Messages, Problem

DEMO = "demo"

log = logging.getLogger(__name__)


@dataclass
class SourceCounts:
    """Counts what became of a source's rows. `distinct` less the counts below it is used."""

    files: int = 0
    rows: int = 0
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
    problems: list[Problem] = field(default_factory=list)
    counts: SourceCounts = field(default_factory=SourceCounts)
    columns: list[tuple[str, str | None]] = field(default_factory=list)  # (question, answer)
    questions: dict[str, str] = field(default_factory=dict)  # by id, before any template
    disputed: set[str] = field(default_factory=set)  # the ids of the conflicts
    goldless: set[str] = field(default_factory=set)  # ids with no answer, or with prose for one

    def drop(self, ids: set[str]) -> int:
        """Drops the problems with these ids, and returns how many there were."""
        before = len(self.problems)
        self.problems = [problem for problem in self.problems if problem.id not in ids]
        return before - len(self.problems)


def read_problems(source: str | Source, config: Data, *, held_out: bool = False) -> list[Problem]:
    """Returns the problems of one source, which takes its unset settings from `config`."""
    return read_source(config.with_defaults(source), config, held_out=held_out).problems


def read_source(source: Source, config: Data, *, held_out: bool) -> LoadedSource:
    """Reads a source's problems in file order, less repeats and those whose repeats disagree.

    `held_out` means that it is for evaluation, which decides the default split and has no limit.
    """
    loaded, parser = LoadedSource(source), RowParser(source)
    counts, first_conflict = loaded.counts, ""
    problems: dict[str, Problem] = {}
    for name, rows in _files(source, parser, held_out):
        counts.files += 1
        before = counts.rows
        with naming_file_in_errors(name):
            for number, row in rows:
                counts.rows += 1
                if row is None:
                    continue
                try:
                    parsed = parser.parse(row)
                except RowError as error:
                    raise RowError(str(error), number) from None
                problem_id = _problem_id(parsed.messages)
                if problem_id not in problems:
                    problems[problem_id] = _make_problem(problem_id, parsed, config)
                    loaded.questions[problem_id] = parsed.messages[-1]["content"]
                    if parsed.is_goldless:
                        loaded.goldless.add(problem_id)
                elif not same_gold(problems[problem_id].answer, parsed.answer):
                    loaded.disputed.add(problem_id)
                    if not first_conflict:
                        file = "" if name == str(source.path) else f" of {name}"
                        first_conflict = f"row {number}{file}"
        if counts.rows == before:  # also one file of many: its export may have failed
            raise InputError(f"{name} holds no problems")
    loaded.problems, loaded.columns = list(problems.values()), list(parser.used)
    counts.distinct, counts.conflicts = len(problems), loaded.drop(loaded.disputed)
    if counts.rows > counts.distinct:
        log.info("%s: %d rows hold %d distinct problems", source.name, counts.rows, counts.distinct)
    if counts.conflicts:
        log.warning(
            "%s: dropped %d problems whose repeats disagree on the answer (the first at %s)",
            source.name,
            counts.conflicts,
            first_conflict,
        )
    if config.limit and not held_out:
        counts.beyond_limit = loaded.drop({p.id for p in loaded.problems[config.limit :]})
    if not loaded.problems:
        raise InputError(f"{source.name} holds no problems")
    return loaded


def _files(source: Source, parser: RowParser, held_out: bool) -> Iterator[tuple[str, Rows]]:
    """Yields the name and the rows of each file. The demo and data in memory count as one file."""
    if isinstance(source.path, InMemoryData):
        yield memory_rows(source.path, source, parser, held_out=held_out)
    elif source.path != DEMO:
        for file in locate(source, held_out=held_out):
            yield file.name, read_rows(file.path, source, parser, file.key)
    elif source.split or source.subset:
        raise InputError("the demo has no split or subset to choose")
    else:
        yield DEMO, enumerate(demo_rows(held_out=held_out), start=1)


def _make_problem(problem_id: str, row: ParsedRow, config: Data) -> Problem:
    is_plain = row.is_text and ("prompt" in row.parsed_columns or config.chat_template is None)
    return Problem(
        problem_id,
        _apply_template(row.messages, config),
        row.answer,
        row.columns,
        parsed_columns=row.parsed_columns,
        ground_truth=row.ground_truth,
        is_chat=not is_plain,
    )


def _problem_id(messages: Messages) -> str:
    """Returns a hash of the question alone, so that it is the same however a file was saved."""
    turns = [
        (message["role"], normalize("NFC", message["content"]).replace("\xa0", " ").strip())
        for message in messages
    ]
    return hashlib.blake2b(json.dumps(turns).encode(), digest_size=8).hexdigest()


def _apply_template(messages: Messages, config: Data) -> Messages:
    """Returns the messages with `data.template` and `data.system` applied."""
    *earlier, last = messages
    # Not str.format: templates are full of LaTeX braces.
    last = {**last, "content": config.template.replace("{problem}", last["content"])}
    if config.system is None:
        return [*earlier, last]
    turns = [message for message in earlier if message["role"] != "system"]
    return [{"role": "system", "content": config.system}, *turns, last]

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
from xdapo.data.shapes import Shape
from xdapo.errors import InputError
from xdapo.types import Messages, Problem

DEMO = "demo"

log = logging.getLogger(__name__)


@dataclass
class SourceCounts:
    """What became of a source's rows. `distinct` less the counts below it is what is used."""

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
    """One source: the problems that are left of it so far, and what became of the others."""

    source: Source
    problems: list[Problem] = field(default_factory=list)
    counts: SourceCounts = field(default_factory=SourceCounts)
    columns: list[tuple[str, str | None]] = field(default_factory=list)  # question's, answer's
    questions: dict[str, str] = field(default_factory=dict)  # by id, before any template
    disputed: set[str] = field(default_factory=set)  # the ids of the conflicts
    goldless: set[str] = field(default_factory=set)  # ids with no answer, or with prose for one

    def drop(self, ids: set[str]) -> int:
        """Returns how many of them it had."""
        before = len(self.problems)
        self.problems = [problem for problem in self.problems if problem.id not in ids]
        return before - len(self.problems)


def read_problems(source: str | Source, config: Data, *, held_out: bool = False) -> list[Problem]:
    return read_source(config.with_defaults(source), config, held_out=held_out).problems


def read_source(source: Source, config: Data, *, held_out: bool) -> LoadedSource:
    """The source's problems in file order, less repeats and those whose repeats disagree."""
    reading, shape = LoadedSource(source), Shape(source)
    counts, first_conflict = reading.counts, ""
    problems: dict[str, Problem] = {}
    for name, rows in _files(source, shape, held_out):
        counts.files += 1
        before = counts.rows
        with naming_file_in_errors(name):
            for number, row in rows:
                counts.rows += 1
                if row is None:
                    continue
                try:
                    messages, answer, columns, is_goldless = shape.split(row)
                except RowError as error:
                    raise RowError(str(error), number) from None
                key = _identify(messages)
                if key not in problems:
                    problems[key] = Problem(key, _dress(messages, config), answer, columns)
                    reading.questions[key] = messages[-1]["content"]
                    if is_goldless:
                        reading.goldless.add(key)
                elif not same_gold(problems[key].answer, answer):
                    reading.disputed.add(key)
                    file = "" if name == str(source.path) else f" of {name}"
                    first_conflict = first_conflict or f"row {number}{file}"
        if counts.rows == before:  # also one file of many: its export may have failed
            raise InputError(f"{name} holds no problems")
    reading.problems, reading.columns = list(problems.values()), list(shape.used)
    counts.distinct, counts.conflicts = len(problems), reading.drop(reading.disputed)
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
        counts.beyond_limit = reading.drop({p.id for p in reading.problems[config.limit :]})
    if not reading.problems:
        raise InputError(f"{source.name} holds no problems")
    return reading


def _files(source: Source, shape: Shape, held_out: bool) -> Iterator[tuple[str, Rows]]:
    """Yields the name and the rows of each file. The demo and data in memory count as one file."""
    if isinstance(source.path, InMemoryData):
        yield memory_rows(source.path, source, shape, held_out=held_out)
    elif source.path != DEMO:
        for file in locate(source, held_out=held_out):
            yield file.name, read_rows(file.path, source, shape, file.key)
    elif source.split or source.subset:
        raise InputError("the demo has no split or subset to choose")
    else:
        yield DEMO, enumerate(demo_rows(held_out=held_out), start=1)


def _identify(messages: Messages) -> str:
    """From the question alone, so that it is the same in every file, however that was saved."""
    turns = [
        (message["role"], normalize("NFC", message["content"]).replace("\xa0", " ").strip())
        for message in messages
    ]
    return hashlib.blake2b(json.dumps(turns).encode(), digest_size=8).hexdigest()


def _dress(messages: Messages, config: Data) -> Messages:
    *earlier, last = messages
    # Not str.format: templates are full of LaTeX braces.
    last = {**last, "content": config.template.replace("{problem}", last["content"])}
    if config.system is None:
        return [*earlier, last]
    turns = [message for message in earlier if message["role"] != "system"]
    return [{"role": "system", "content": config.system}, *turns, last]

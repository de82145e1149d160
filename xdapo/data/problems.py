"""Reads a source into distinct problems, and keeps training and evaluation problems apart."""

import hashlib
import json
import logging
from collections.abc import Iterable
from pathlib import Path
from unicodedata import normalize

from xdapo.config import Data
from xdapo.data.demo import demo_rows
from xdapo.data.files import Row, read_rows
from xdapo.data.shapes import ShapeError, split_row
from xdapo.errors import InputError
from xdapo.rollout import Problem

DEMO = "demo"

log = logging.getLogger(__name__)


def read_problems(source: str, config: Data, *, held_out: bool = False) -> list[Problem]:
    """The source's problems in file order, less repeats and those whose repeats disagree."""
    rows: Iterable[tuple[int, Row]]
    if source == DEMO:
        rows = enumerate(demo_rows(held_out=held_out), start=1)
    else:
        rows = read_rows(Path(source).expanduser())
    problems: dict[str, Problem] = {}
    conflicts: dict[str, int] = {}
    count = 0
    for number, row in rows:
        count += 1
        try:
            messages, answer, columns = split_row(row)
        except ShapeError as error:
            raise InputError(f"{source}, row {number}: {error}") from None
        key = _identify(messages)
        if key not in problems:
            problems[key] = Problem(key, _dress(messages, config), answer, columns)
        elif problems[key].answer != answer:
            conflicts.setdefault(key, number)
    if count > len(problems):
        log.info("%s: %d rows hold %d distinct problems", source, count, len(problems))
    if conflicts:
        log.warning(
            "%s: dropped %d problems whose repeats disagree on the answer (the first at row %d)",
            source,
            len(conflicts),
            min(conflicts.values()),
        )
    if len(conflicts) == len(problems):
        raise InputError(f"{source} holds no problems")
    return [problem for key, problem in problems.items() if key not in conflicts]


def _identify(messages: list[dict[str, str]]) -> str:
    """From the question alone, so that it is the same in every file, however that was saved."""
    turns = [
        (message["role"], normalize("NFC", message["content"]).replace("\xa0", " ").strip())
        for message in messages
    ]
    return hashlib.blake2b(json.dumps(turns).encode(), digest_size=8).hexdigest()


def _dress(messages: list[dict[str, str]], config: Data) -> list[dict[str, str]]:
    *earlier, last = messages
    # Not str.format: templates are full of LaTeX braces.
    last = {**last, "content": config.template.replace("{problem}", last["content"])}
    if config.system is None:
        return [*earlier, last]
    turns = [message for message in earlier if message["role"] != "system"]
    return [{"role": "system", "content": config.system}, *turns, last]


def hold_out(problems: list[Problem], most: int) -> list[Problem]:
    """At most a fifth of the problems, chosen by id: the same for every seed and row order."""
    if len(problems) < 2:
        raise InputError(
            "one problem is too few to hold some out: set EVAL_DATA_PATH or evaluator=none"
        )
    count = max(1, min(most, len(problems) // 5))
    return sorted(problems, key=lambda problem: problem.id)[:count]


def without(problems: list[Problem], others: list[Problem]) -> list[Problem]:
    taken = {problem.id for problem in others}
    return [problem for problem in problems if problem.id not in taken]

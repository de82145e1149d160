"""print a source's problems as training reads them"""

import json
import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout
from decimal import Decimal
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from xdapo.checkpoint.origin import find_origin
from xdapo.cli.common import print_line, stored_rows, until_the_reader_leaves
from xdapo.config import Data, Source
from xdapo.config.loading import load_experiment
from xdapo.config.messages import explain
from xdapo.data.problems import ReadOptions, read_problems
from xdapo.data.resting import ATTEMPTS, PASS_RATE
from xdapo.data.rows import WrittenFloat
from xdapo.errors import InputError
from xdapo.monitor.pass_rates import count_attempts
from xdapo.types import Problem

_FLAGS = {  # each is the field of `Source` with that name
    "question_column": "the column that holds the question; a.b is b within a",
    "answer_column": "the column that holds the gold answer",
    "split": "of a folder, a hub name, a workbook, or a JSON object with several lists",
    "subset": "of a folder or a hub name",
    "encoding": "of a text file that is not UTF-8, such as cp1252",
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", help="a data file, a folder, a glob or a hub name")
    parser.add_argument("--config", type=Path, help="use its data settings, and add the prompt")
    for name, meaning in _FLAGS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", metavar="NAME", help=meaning)
    parser.add_argument(
        "--no-require-answer",
        dest="require_answer",
        action="store_const",
        const=False,
        help="read rows that have no gold answer, for a judger of your own",
    )
    parser.add_argument(
        "--pass-rates",
        type=Path,
        metavar="RUN_DIR",
        help="print the rows as data again, with each one's pass_rate in that run",
    )


def run(arguments: Namespace) -> None:
    experiment = load_experiment(arguments.config) if arguments.config else None
    data = experiment.data if experiment else Data()
    source, held_out = _source(arguments, data)
    options = ReadOptions()
    if experiment:
        options = ReadOptions.of(experiment, find_origin(experiment).has_legacy_reading)
    with redirect_stdout(sys.stderr):  # what `data.prompt` prints is not a result
        problems = read_problems(source, data, held_out=held_out, options=options)
    if arguments.pass_rates:
        _print_with_pass_rates(problems, arguments.pass_rates.expanduser(), source)
        return
    renderer = None
    if experiment:
        from xdapo.envs.agent_setup import build_renderer
        from xdapo.model.source import find_model

        tokenizer = find_model(experiment.model).tokenizer
        renderer = build_renderer(experiment, tokenizer, is_legacy=options.is_legacy)
        problems = renderer.tokenize(problems, source.name)
    with until_the_reader_leaves():
        for problem in problems:
            rendered = {"prompt": renderer.render(problem)} if renderer and problem.question else {}
            row = {"id": problem.id, "messages": problem.messages, "answer": problem.answer}
            print_line(row | rendered)


def _print_with_pass_rates(problems: list[Problem], run: Path, source: Source) -> None:
    """Prints each problem's row, so that the next run reads the same problems from the output."""
    counts = count_attempts(stored_rows(run, "samples/step-*.jsonl"))
    if not counts:
        raise InputError(f"{run} holds no training sample that was judged right or wrong")
    if not any(problem.id in counts for problem in problems):
        raise InputError(
            f"{run} drew none of the problems of {source.name}. If it read them with settings of "
            "its own, add --config"
        )
    with until_the_reader_leaves():
        for problem in problems:
            row = {**problem.parsed_columns, **problem.columns}
            if attempts := counts.get(problem.id):
                row |= {PASS_RATE: attempts.right / attempts.total, ATTEMPTS: attempts.total}
            print(json.dumps(_with_exact_numbers(row), default=str))


def _with_exact_numbers(value: Any) -> Any:
    """Returns a value in which each number that a float would round is text."""
    if isinstance(value, dict):
        return {name: _with_exact_numbers(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_exact_numbers(item) for item in value]
    if isinstance(value, WrittenFloat) and Decimal(repr(float(value))) != value.exact:
        return str(value.exact)
    return value


def _source(arguments: Namespace, data: Data) -> tuple[Source, bool]:
    """Returns the source to read, with the flags applied, and whether it is for evaluation."""
    flags = {name: getattr(arguments, name) for name in (*_FLAGS, "require_answer")}
    flags = {name: value for name, value in flags.items() if value is not None}
    if "question_column" in flags:
        flags["prompt"] = None
    try:
        source, held_out = _source_in_config(arguments.file, data)
        return source.replace(**flags), held_out
    except ValidationError as error:
        raise InputError(explain(error)) from None


def _source_in_config(path: str, data: Data) -> tuple[Source, bool]:
    """Returns the config's source of that path, or else a new one, and whether it is in `eval`."""
    for sources, held_out in ((data.sources("train"), False), (data.sources("eval"), True)):
        for source in sources:
            if isinstance(source.path, str) and Path(source.path) == Path(path):
                return source, held_out
    return Source(path), False

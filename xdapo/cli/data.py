"""print a source's problems as training reads them"""

import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout
from pathlib import Path

from pydantic import ValidationError

from xdapo.checkpoint.origin import find_origin
from xdapo.cli.common import print_line, until_the_reader_leaves
from xdapo.config import Data, Source
from xdapo.config.loading import load_experiment
from xdapo.config.messages import explain
from xdapo.data.problems import ReadOptions, read_problems
from xdapo.errors import InputError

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


def run(arguments: Namespace) -> None:
    experiment = load_experiment(arguments.config) if arguments.config else None
    data = experiment.data if experiment else Data()
    source, held_out = _source(arguments, data)
    options = ReadOptions()
    if experiment:
        options = ReadOptions(experiment.has_episodes, find_origin(experiment).has_legacy_reading)
    with redirect_stdout(sys.stderr):  # what `data.prompt` prints is not a result
        problems = read_problems(source, data, held_out=held_out, options=options)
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

"""The command line: argument handling and exit statuses."""

import argparse
import json
import logging
import os
import re
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from xdapo.config import Data
from xdapo.config.loading import LoadedConfig, load_config
from xdapo.data.problems import read_problems
from xdapo.errors import InputError, SignalError, XdapoError
from xdapo.report.console import console, show_notices

log = logging.getLogger(__name__)


def _load(arguments: argparse.Namespace) -> LoadedConfig:
    config = load_config(arguments.config, arguments.overrides)
    log.info("%s%s", config.experiment.name, f": {config.size}" if config.size else "")
    for override in config.overrides:
        log.info("override: %s", override)
    return config


def _train(arguments: argparse.Namespace) -> None:
    config = _load(arguments)
    from xdapo.pipeline import train  # torch is slow to import, so a bad config is told first

    train(config)


def _check(arguments: argparse.Namespace) -> None:
    experiment = _load(arguments).experiment
    from xdapo.model.source import download
    from xdapo.plan import make_plan

    if arguments.download:  # first: a machine with a network often lacks the run's devices
        download(experiment.model)
    summary = make_plan(experiment).summary()
    lines = (f"{key}: {value}" for key, value in summary.items())
    print(json.dumps(summary) if arguments.json else "\n".join(lines))


def _init(arguments: argparse.Namespace) -> None:
    package, target = Path(__file__).parent, arguments.file
    packaged = package / "config" / "starter.py.txt"  # a wheel's copy of the checkout's config
    source = packaged if packaged.exists() else package.parent / "configs" / "dapo_math_async.py"
    text = source.read_text().replace("configs/dapo_math_async.py", target.name)
    text = text.replace("dapo_math_async", re.sub(r"\W", "_", target.stem))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror}") from None
    log.info("wrote %s; run it with: python -m xdapo.launch %s", target, target)


def _data(arguments: argparse.Namespace) -> None:
    experiment = load_config(arguments.config).experiment if arguments.config else None
    problems = read_problems(arguments.file, experiment.data if experiment else Data())
    prompter = None
    if experiment:
        from xdapo.data.prompts import Prompter
        from xdapo.model.source import find_model

        prompter = Prompter(experiment.data, find_model(experiment.model).tokenizer)
        problems = prompter.tokenize(problems, arguments.file)
    try:
        for problem in problems:
            rendered = {"prompt": prompter.render(problem)} if prompter else {}
            row = {"id": problem.id, "messages": problem.messages, "answer": problem.answer}
            print(json.dumps(row | rendered))
        sys.stdout.flush()
    except BrokenPipeError:  # as in `xdapo data FILE | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="xdapo", description="Train language models with DAPO.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    train = commands.add_parser("train", help="train a model (also: python -m xdapo.launch)")
    train.set_defaults(command=_train)
    check = commands.add_parser("check", help="check a config, its data and this machine")
    check.add_argument("--download", action="store_true", help="fetch the model for offline use")
    check.add_argument("--json", action="store_true", help="print one JSON object")
    check.set_defaults(command=_check)
    for command in (train, check):
        command.add_argument("config", type=Path, help="a Python module that defines `experiment`")
        command.add_argument(
            "overrides", nargs="*", default=[], metavar="key=value", help="as in steps=3"
        )

    init = commands.add_parser("init", help="write a config to start from")
    init.add_argument("file", type=Path)
    init.set_defaults(command=_init)

    data = commands.add_parser("data", help="print a file's problems as training reads them")
    data.add_argument("file", help="JSONL or parquet")
    data.add_argument("--config", type=Path, help="use its prompt settings, and add the prompt")
    data.set_defaults(command=_data)
    return parser


def run_command(argv: Sequence[str]) -> int:
    """Returns the exit status."""
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    if rest:  # argparse does not take overrides that follow a flag
        if "overrides" not in arguments or any(item.startswith("-") for item in rest):
            parser.error(f"unrecognized arguments: {' '.join(rest)}")
        arguments.overrides = [*arguments.overrides, *rest]
    show_notices()
    try:
        arguments.command(arguments)
    except XdapoError as error:
        console.print(f"xdapo: {error}", style="red")
        return error.exit_status
    except KeyboardInterrupt:
        console.print("xdapo: stopped by a signal")
        return SignalError.exit_status
    return 0


def prefer_huge_pages() -> None:
    """Spares CPU training most of its page faults. Torch reads it at its first allocation."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def main(argv: Sequence[str] | None = None) -> NoReturn:
    prefer_huge_pages()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        status = run_command(sys.argv[1:] if argv is None else argv)
    except Exception:
        traceback.print_exc()
        status = 1
    if status == 0:
        sys.exit(0)
    # A thread may still be inside torch, where the interpreter's own shutdown would hang or abort.
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)

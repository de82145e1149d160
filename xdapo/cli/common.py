"""What several commands share: a config with its overrides, and JSON lines as output."""

import json
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from xdapo.api import load_config
from xdapo.config import Experiment
from xdapo.config.loading import load_experiment
from xdapo.errors import InputError
from xdapo.monitor.console import show_config


def add_config_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("config", type=Path, help="a Python module that defines `experiment`")
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="key=value", help="as in steps=3"
    )


def load(arguments: Namespace, usual_size: tuple[str, str] | None = None) -> Experiment:
    """Loads the command's config. `usual_size` is the size to take if SIZE is unset, and why."""
    if not usual_size or os.environ.get("SIZE"):
        return load_config(arguments.config, *arguments.overrides)
    experiment = load_experiment(arguments.config, arguments.overrides, *usual_size)
    show_config(experiment)
    return experiment


def print_line(row: dict[str, Any]) -> None:
    print(json.dumps(row))


@contextmanager
def until_the_reader_leaves() -> Iterator[None]:
    """Ends the block quietly when its output is closed, as in `xdapo data FILE | head`."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def stored_rows(folder: Path, pattern: str) -> Iterator[dict[str, Any]]:
    """Yields the rows of the matching JSONL files, except a line that is still being written."""
    for path in sorted(folder.glob(pattern)):
        try:
            with path.open("rb") as lines:
                yield from (json.loads(line) for line in lines if line.endswith(b"\n"))
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read {path}: {error}") from None

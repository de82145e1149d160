"""What several commands share: a config with its overrides, and JSON lines as output."""

import json
import logging
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from xdapo.checkpoint.folder import RunFolder
from xdapo.config.loading import LoadedConfig, load_config

log = logging.getLogger(__name__)


def add_config_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("config", type=Path, help="a Python module that defines `experiment`")
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="key=value", help="as in steps=3"
    )


def load(arguments: Namespace, usual_size: tuple[str, str] | None = None) -> LoadedConfig:
    """`usual_size` is the one to take where SIZE is not set, and why."""

    def in_size(size: str, why: str) -> LoadedConfig:
        config = load_config(arguments.config, arguments.overrides, size)
        return replace(config, size=f"{size} size, because {why}") if config.size else config

    is_open = not os.environ.get("SIZE")
    if usual_size and is_open:  # at once: the overrides may be invalid for the other size
        config = in_size(*usual_size)
    else:
        config = load_config(arguments.config, arguments.overrides)
        size = RunFolder(config).size_so_far() if config.size and is_open else None
        if size and not str(config.size).startswith(size):  # as on a machine that now has no GPU
            config = in_size(size, "the run began with it")
    log.info("%s%s", config.experiment.name, f": {config.size}" if config.size else "")
    for override in config.overrides:
        log.info("override: %s", override)
    return config


def print_line(row: dict[str, Any]) -> None:
    print(json.dumps(row))


@contextmanager
def until_the_reader_leaves() -> Iterator[None]:
    """As in `xdapo data FILE | head`."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

"""The command line: argument handling and exit statuses."""

import argparse
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from xdapo.cli import check, dashboard, data, doctor, evaluate, init, judge, simulate, train
from xdapo.errors import SignalError, XdapoError
from xdapo.monitor.console import say, show_notices

_COMMANDS = {
    "train": train,
    "eval": evaluate,
    "dashboard": dashboard,
    "check": check,
    "doctor": doctor,
    "simulate": simulate,
    "init": init,
    "data": data,
    "judge": judge,
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="xdapo", description="Train language models with DAPO.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__)
        command.set_defaults(command=module.run)
        module.add_arguments(command)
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
        say(f"xdapo: {error}", style="red")
        return error.exit_status
    except KeyboardInterrupt:
        say("xdapo: stopped by a signal")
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

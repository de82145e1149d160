"""The command line: arguments, signals and exit statuses. Each command has a module here."""

import argparse
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from xdapo.cli import check, dashboard, data, doctor, evaluate, export, init, judge, simulate, train
from xdapo.errors import InputError, XdapoError
from xdapo.monitor.console import say, show_notices
from xdapo.utils.process import prefer_huge_pages

_FAILED, _BAD_INPUT, _STOPPED = 1, 2, 75  # exit statuses
_COMMANDS = {
    "train": train,
    "eval": evaluate,
    "export": export,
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
    """Runs one command, and returns its exit status."""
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
        return _BAD_INPUT if isinstance(error, InputError) else _FAILED
    except KeyboardInterrupt:
        say("xdapo: stopped by a signal")
        return _STOPPED
    return 0


def _interrupt_on_signals() -> None:
    """Makes a first SIGINT, SIGTERM or SIGHUP act as Ctrl-C, and a second one kill the process."""
    second_time = {signal.SIGINT: signal.SIG_DFL, signal.SIGTERM: signal.SIG_DFL}
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        second_time[signal.SIGHUP] = signal.SIG_IGN  # a closing terminal sends it twice

    def interrupt(*_: object) -> NoReturn:
        for number, action in second_time.items():
            signal.signal(number, action)
        raise KeyboardInterrupt

    for number in second_time:
        signal.signal(number, interrupt)


def main(argv: Sequence[str] | None = None) -> NoReturn:
    """Runs the command that the arguments name, and exits the process."""
    prefer_huge_pages()
    _interrupt_on_signals()
    try:
        status = run_command(sys.argv[1:] if argv is None else argv)
    except Exception:
        traceback.print_exc()
        status = _FAILED
    if status == 0:
        sys.exit(0)
    # A thread may still be inside torch, where the interpreter's own shutdown would hang or abort.
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)

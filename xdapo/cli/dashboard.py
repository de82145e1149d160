"""serve a live page of one or more runs, on loopback"""

import errno
import logging
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from pathlib import Path

from xdapo.errors import InputError
from xdapo.monitor.dashboard.reader import RunReader
from xdapo.monitor.dashboard.server import Dashboard

_USUAL_PORT = 8642

log = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN_DIR")
    parser.add_argument("--port", type=int, help=f"by default {_USUAL_PORT}, or else any free one")


def run(arguments: Namespace) -> None:
    readers = [RunReader(_run_folder(path.expanduser())) for path in arguments.runs]
    with _listen(readers, arguments.port) as server, suppress(KeyboardInterrupt):
        port = server.server_address[1]
        print(f"http://127.0.0.1:{port}/", flush=True)
        log.info("from another machine: ssh -L %d:127.0.0.1:%d THIS_HOST", port, port)
        server.serve_forever()


def _run_folder(path: Path) -> Path:
    """Returns the path, or raises an InputError if it cannot be a run's folder."""
    if not path.is_dir():
        raise InputError(f"no run folder at {path}")
    is_run = any((path / name).exists() for name in ("metrics.jsonl", ".lock"))
    if not is_run and any(path.iterdir()):  # an empty one may be about to get its run
        inside = ", ".join(str(file.parent) for file in sorted(path.glob("*/metrics.jsonl"))[:5])
        hint = f"; these are: {inside}" if inside else ""
        raise InputError(f"{path} is no run folder{hint}")
    return path


def _listen(readers: list[RunReader], port: int | None) -> Dashboard:
    """Opens the server on `port`, or by default on the usual port or else any free one."""
    try:
        return Dashboard(readers, _USUAL_PORT if port is None else port)
    except (OSError, OverflowError) as error:
        if port is None and getattr(error, "errno", None) == errno.EADDRINUSE:
            return Dashboard(readers, 0)
        raise InputError(f"cannot listen on port {port}: {error}") from None

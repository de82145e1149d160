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
_LOG_ENDINGS = (".log", ".out", ".err", "logs")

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
    """Returns the path, or raises an InputError if it is no run's folder and cannot become one.

    A launcher makes its folder only after it has read the data, so a missing one is waited for.
    """
    if any((path / name).exists() for name in ("metrics.jsonl", ".lock")):
        return path
    if path.is_file():
        raise InputError(f"{path} is a file, and no run folder")
    if "*" in str(path) and not path.exists():
        raise InputError(f"no run folder matches {path}")
    # A launch script may have made the folder already, for the launcher's output.
    if any(not entry.name.endswith(_LOG_ENDINGS) for entry in path.glob("*")):
        inside = _runs_in(path)
        raise InputError(f"{path} is no run folder" + (f"; these are: {inside}" if inside else ""))
    beside = _runs_in(path.parent)
    log.warning("waiting for a run at %s%s", path, f"; these exist: {beside}" if beside else "")
    return path


def _runs_in(folder: Path) -> str:
    return ", ".join(str(file.parent) for file in sorted(folder.glob("*/metrics.jsonl"))[:5])


def _listen(readers: list[RunReader], port: int | None) -> Dashboard:
    """Opens the server on `port`, or by default on the usual port or else any free one."""
    try:
        return Dashboard(readers, _USUAL_PORT if port is None else port)
    except (OSError, OverflowError) as error:
        if port is None and getattr(error, "errno", None) == errno.EADDRINUSE:
            return Dashboard(readers, 0)
        raise InputError(f"cannot listen on port {port}: {error}") from None

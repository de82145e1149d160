"""Runs one Ray node that makes no outside call and leaves nothing behind.

    python -m xdapo.cluster.node --head [--at HOST:PORT] [options of `ray start`]
    python -m xdapo.cluster.node --at HOST:PORT [options of `ray start`]

A head prints its address, and runs until its standard input closes. Without --at it listens on
loopback alone. Any other node runs until the head is gone.
"""

import argparse
import os
import random
import select
import signal
import site
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import psutil

REAL_HOME = "XDAPO_REAL_HOME"
# Ray then takes loopback for this machine's address, as it does on a laptop.
LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

# The system hands out only higher ports by itself, as it does to Ray's other sockets.
_CLIENT_PORTS = range(11000, 20000)
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_HEAD_START_S = 900.0
_HEAD_SILENCE_S = 10.0
# A 0 asks for any free port, so that two jobs can share a machine.
_ALWAYS = [
    "--block",
    "--disable-usage-stats",
    "--min-worker-port=0",
    "--max-worker-port=0",
    "--dashboard-agent-listen-port=0",
]
_HEAD = ["--head", "--include-dashboard=false"]


def _environment(scratch: Path) -> dict[str, str]:
    """Returns Ray's environment, with a scratch home that holds an empty cluster config.

    Without that file, Ray asks cloud metadata services where it is.
    """
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    home = Path.home()
    cache = os.environ.get("XDG_CACHE_HOME") or str(home / ".cache")
    kept = {"HF_HOME": f"{cache}/huggingface", "PYTHONUSERBASE": site.getuserbase()}
    if (home / ".ray").is_dir():  # it may hold the cluster's token
        (scratch / ".ray").symlink_to(home / ".ray")
    ours = {"HOME": str(scratch), REAL_HOME: str(home), "RAY_USAGE_STATS_ENABLED": "0"}
    return {**kept, **os.environ, **ours}


def _end_session(leader: subprocess.Popen[bytes]) -> None:
    """Kills all of Ray's processes. They change group and parent, but keep their session."""
    while True:
        members = []
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                is_ours = os.getsid(process.pid) == leader.pid
                if is_ours and process.status() != psutil.STATUS_ZOMBIE:
                    members += [process, *process.children(recursive=True)]
        if not members:
            leader.wait()
            return
        for process in members:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(members, timeout=0.2)


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if "://" in address or not host or not port.isdecimal() or int(port) > 65535:
        raise ValueError(f"{address!r} is not HOST:PORT")
    return host.strip("[]"), int(port)


def is_reachable(address: tuple[str, int], within_s: float) -> bool:
    """Returns whether something accepts a connection there within that time."""
    deadline = time.monotonic() + within_s
    while time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection(address, timeout=within_s):
            return True
        time.sleep(0.5)
    return False


def _client_port(address: str) -> int:
    """Returns a free port that stays free until Ray binds it, which is seconds later."""
    for port in random.sample(_CLIENT_PORTS, 100):
        with suppress(OSError), socket.create_server((address, port)):
            return port
    raise ConnectionError(f"found no free port on {address} for Ray")


def _options(is_head: bool, at: tuple[str, int]) -> tuple[list[str], str]:
    """Returns Ray's options, and this node's address: the one from which it reaches the head."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((at[0], at[1] or 1))  # sends nothing
        own_address, head = probe.getsockname()[0], probe.getpeername()[0]
    if head.startswith("127."):
        own_address = head
    if (
        own_address == "127.0.0.1" and not is_head
    ):  # Ray would swap it for one found by way of the internet
        raise ValueError("for several nodes on one machine, put the head at 127.0.0.2")
    role = [*_HEAD, f"--port={at[1]}"] if is_head else [f"--address={head}:{at[1]}"]
    if is_head and find_spec("grpc"):  # Ray then serves remote clients, by default on a fixed port
        role.append(f"--ray-client-server-port={_client_port(own_address)}")
    return [*_ALWAYS, *role, f"--node-ip-address={own_address}"], own_address


def _run(is_head: bool, at: tuple[str, int], extra: list[str], scratch: Path) -> None:
    """Runs `ray start` until the head ends, and then removes all that it started."""
    options, own_address = _options(is_head, at)
    if not is_head and not is_reachable(at, _HEAD_START_S):
        raise ConnectionError(f"no head has come up at {at[0]}:{at[1]}")
    start = [sys.executable, "-m", "ray.scripts.scripts", "start", f"--temp-dir={scratch}"]
    environment = _environment(scratch) | (LOOPBACK_ONLY if own_address == "127.0.0.1" else {})
    with (scratch / "output").open("wb") as output:
        ray = subprocess.Popen(
            [*start, *options, *extra],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        record, address = scratch / "ray_current_cluster", ""
        while ray.poll() is None:
            if is_head:
                if not address and record.exists() and (address := record.read_text().strip()):
                    print(address, flush=True)
                if select.select([sys.stdin], [], [], 0.1)[0]:
                    return
            elif is_reachable(at, _HEAD_SILENCE_S):
                time.sleep(1)
            else:
                return
        if is_head or is_reachable(at, 1):
            raise ChildProcessError(f"Ray ended with:\n{(scratch / 'output').read_text()[-2000:]}")
    finally:
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        _end_session(ray)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("--head", action="store_true")
    parser.add_argument("--at", default="127.0.0.1:0")
    arguments, extra = parser.parse_known_args()
    for number in _SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: sys.exit(0))
    # Not in TMPDIR, which can be too long a path for Ray's sockets.
    base = os.environ.get("RAY_TMPDIR", "/tmp")
    try:
        with tempfile.TemporaryDirectory(prefix="xdapo-", dir=base) as scratch:
            _run(arguments.head, split_address(arguments.at), extra, Path(scratch))
    except (OSError, ValueError) as error:
        sys.exit(f"xdapo: cannot run a node of the cluster at {arguments.at}: {error}")


if __name__ == "__main__":
    main()

"""A launcher as a process of its own, and all the processes that come of it."""

import os
import re
import shutil
import subprocess
import sys
import time
import warnings
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from project import FATES, lines

LOOPBACK = ("127.0.0.1", "::1", "::ffff:127.0.0.1")
LAUNCH = [sys.executable, "-m", "xdapo.launch", "tiny.py"]


class Launcher:
    def __init__(self, process):
        self.process, self.output, self.family = process, "", set()

    def wait_for(self, text):
        """Also notes the processes that exist by then."""
        for line in self.process.stderr:
            self.output += line
            if text in line:
                self.family.update(psutil.Process(self.process.pid).children(recursive=True))
                return
        raise AssertionError(f"it ended without {text!r}:\n{self.output}\n{actor_logs()}")

    def finish(self):
        self.output += self.process.communicate(timeout=150)[1]
        return self.process.returncode

    def check_listens_on_loopback_alone(self):
        hosts = set()
        for process in self.survivors():
            with suppress(psutil.NoSuchProcess):
                sockets = process.net_connections()
                hosts |= {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN}
        assert hosts and hosts <= set(LOOPBACK)

    def survivors(self, within_s=0):
        deadline = time.monotonic() + within_s
        while (alive := list(filter(is_alive, self.family))) and time.monotonic() < deadline:
            time.sleep(0.2)
        return alive


@contextmanager
def launch(command, **environment):
    process = subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | environment, process_group=0
    )
    launcher = Launcher(process)
    try:
        yield launcher
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(timeout=20)
        process.kill()
        for member in launcher.survivors(within_s=10):
            with suppress(psutil.Error):
                member.kill()


def is_alive(process):
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def actor(name, folder="runs/tiny"):
    """The newest process of a rank or an engine, and its node."""
    text = Path(folder, "logs", f"{name}.log").read_text()
    pid, node = re.findall(r"^process (\d+) on node (\w+)", text, re.MULTILINE)[-1]
    return psutil.Process(int(pid)), node


def actor_logs():
    return "\n".join(f"{path}:\n{path.read_text()[-3000:]}" for path in Path().glob("**/logs/*"))


def traced(command):
    """Under strace, where the system has it and allows it."""
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "connect", "-o"]
    if shutil.which("strace") and subprocess.run([*strace, os.devnull, "true"]).returncode == 0:
        return [*strace, "calls", *command]
    warnings.warn("without strace, outside calls go unchecked", stacklevel=1)
    return command


def outside_addresses():
    """Of every `connect` in the trace. The system's own name servers do not count."""
    if not Path("calls").exists():
        return set()
    calls = [line for line in Path("calls").read_text().splitlines() if " connect(" in line]
    found = re.findall(r'port=htons\((\d+)\).*?"([^"]+)"', "\n".join(calls))
    assert len(found) > 20
    name_servers = re.findall(r"nameserver\s+(\S+)", Path("/etc/resolv.conf").read_text())
    allowed = {(server, "53") for server in name_servers}
    return {(host, port) for port, host in found if host not in LOOPBACK} - allowed


def checked_steps(folder="runs/tiny", tolerance=1e-3, first=1):
    """The steps' metrics, after checking what must hold on every schedule and engine."""
    steps = [row for row in lines("metrics.jsonl", folder) if row["step"] >= first]
    for row in steps:
        assert row["tokens/generated"] == sum(row[f"tokens/{f}"] for f in (*FATES, "pending"))
        assert (row["mismatch/fresh_abs_mean"] or 0) < tolerance
    gaps = [row["mismatch/load_abs_mean"] for row in steps]
    assert max(gap or 0 for gap in gaps) < tolerance
    assert gaps.count(None) <= 2 * steps[-1]["engine/restarts"]
    return steps

"""A user's function that freezes its process. Each case is a process of its own."""

import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from launcher import is_alive

SCRIPT = """
import asyncio, re, sys, time
from pathlib import Path
from xdapo.user_code import watchdog
from xdapo.user_code.calls import Limits, UserCalls, call_on_loop
from xdapo.user_code.worker import Call

def regex(_): re.match("(a+)+$", "a" * 60 + "b")
async def blocking(_): time.sleep(99)
def keep(_): time.sleep(99)
def patient(_): [time.sleep(0.1) for _ in range(10)]
def spawn(_): __import__("subprocess").run(["sleep", "99"])

async def main(name, timeout_s):
    with watchdog.guarding_user_code(Path("logs")):
        print(flush=True)
        if name == "keep":
            call_on_loop(keep, None, timeout_s)
        limits = Limits("judger", 1, timeout_s, processes=name == "spawn")
        await UserCalls([globals()[name]], limits).run(Call((None,)))

watchdog.GRACE_S = 1
watchdog.signal.signal(15, lambda *_: None)  # as the command line does, it handles SIGTERM
try:
    asyncio.run(main(sys.argv[1], float(sys.argv[2])))
except Exception as error:
    print(error, file=sys.stderr)
"""


@contextmanager
def started(folder, name, timeout_s):
    (folder / "mine.py").write_text(SCRIPT)
    command = [sys.executable, "mine.py", name, str(timeout_s)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=folder, **options) as process:
        try:
            process.stdout.readline()
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize(("name", "line"), [("regex", 8), ("blocking", 9), ("keep", 10)])
def test_a_frozen_launcher_is_ended_with_the_line_and_the_remedy(tmp_path, name, line):
    with started(tmp_path, name, 0.2) as process:
        message = process.communicate(timeout=30)[1]
    assert process.returncode == -signal.SIGKILL
    assert f"mine.py, line {line}." in message
    assert ("judger.processes=True" in message) == (name != "keep")
    assert f"line {line} in {name}" in (tmp_path / "logs/user_code.log").read_text()


def test_a_second_signal_ends_a_launcher_that_cannot_handle_the_first(tmp_path):
    with started(tmp_path, "regex", 999) as process:
        for _ in range(2):
            time.sleep(0.7)
            process.terminate()
        assert "mine.py, line 8" in process.communicate(timeout=30)[1]


def test_a_workers_children_end_with_a_killed_launcher(tmp_path):
    with started(tmp_path, "spawn", 999) as process:
        while not any(p.name() == "sleep" for p in psutil.Process(process.pid).children(True)):
            time.sleep(0.05)
        family = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        process.communicate(timeout=30)  # each of them holds its standard error
    time.sleep(0.2)
    assert not any(map(is_alive, family))


def test_a_suspended_launcher_is_left_alone(tmp_path):
    with started(tmp_path, "patient", 1.5) as process:
        time.sleep(0.3)
        process.send_signal(signal.SIGSTOP)
        time.sleep(4.5)
        if sys.platform == "linux":  # no request for a dump waits for it
            assert "ShdPnd:\t0000000000000000" in Path(f"/proc/{process.pid}/status").read_text()
        process.send_signal(signal.SIGCONT)
        assert process.wait(timeout=30) == 0

"""Calls to a user's function, on threads and in worker processes."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
from launcher import is_alive

from xdapo.errors import InputError, RunError
from xdapo.user_code.calls import Limits, UserCalls
from xdapo.user_code.errors import UserCodeError
from xdapo.user_code.watchdog import guarding_user_code
from xdapo.user_code.worker import Call


@pytest.fixture
async def calls_to(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = []

    def calls_to(function, workers=1, timeout_s=20.0, processes=False):
        made.append(UserCalls([function], Limits("judger", workers, timeout_s, processes)))
        return lambda *arguments, calls=made[-1]: calls.run(Call(arguments))

    yield calls_to
    for calls in made:
        await calls.close()


@pytest.mark.parametrize("processes", [False, True])
@pytest.mark.parametrize("is_async", [False, True])
async def test_a_call_changes_neither_its_arguments_nor_the_directory(
    calls_to, processes, is_async
):
    def meddle(row):
        row["tests"].pop()
        before = os.getcwd()
        os.chdir("/")
        return len(row["tests"]), before

    async def meddle_later(row):
        return meddle(row)

    row, home = {"tests": [1, 2, 3]}, os.getcwd()
    call = calls_to(meddle_later if is_async else meddle, processes=processes)
    with guarding_user_code(None):
        assert [await call(row), await call(row), (2, os.getcwd())] == [(2, home)] * 3


@pytest.mark.parametrize("processes", [False, True])
async def test_an_error_names_the_users_line_and_not_a_librarys(calls_to, processes):
    def broken():
        return Path("missing").read_text()

    with pytest.raises(UserCodeError, match="FileNotFoundError") as caught:
        await calls_to(broken, processes=processes)()
    assert caught.value.where == f"{__file__}, line {broken.__code__.co_firstlineno + 1}"
    assert "pathlib" in caught.value.details


@pytest.mark.parametrize("is_async", [False, True])
async def test_calls_that_time_out_keep_their_slots_until_they_end(calls_to, is_async):
    running, counts = [], []

    def slow():
        counts.append(len(running))
        running.append(1)
        time.sleep(0.15)
        running.pop()

    async def stubborn():
        counts.append(len(running))
        running.append(1)
        try:
            await asyncio.sleep(9)
        finally:
            await asyncio.sleep(0.1)
            running.pop()

    call = calls_to(stubborn if is_async else slow, workers=2, timeout_s=0.05)
    errors = await asyncio.gather(*(call() for _ in range(8)), return_exceptions=True)
    assert all("judger.timeout_s" in str(error) and __file__ in str(error) for error in errors)
    assert len(counts) == 8 and max(counts) == 1


async def test_a_run_ends_once_every_worker_is_stuck(calls_to, monkeypatch):
    monkeypatch.setattr("xdapo.user_code.calls.GRACE_S", 0.1)
    release = threading.Event()
    call = calls_to(lambda: release.wait(), timeout_s=0.05)
    with pytest.raises(UserCodeError):
        await call()
    with pytest.raises(RunError, match=r"test_calls.py, line \d+\. With judger.processes=True"):
        await call()
    release.set()


async def test_a_call_whose_group_has_expired_is_not_stuck_before_its_timeout(
    calls_to, monkeypatch
):
    monkeypatch.setattr("xdapo.user_code.calls.GRACE_S", 0.05)
    call = calls_to(time.sleep)
    expired = asyncio.create_task(call(0.4))
    await asyncio.sleep(0.05)
    expired.cancel()
    assert await call(0) is None


async def test_a_timeout_kills_the_worker_and_its_children_and_the_next_call_works(calls_to):
    def judge(mode):
        if mode == "hang":
            child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(99)"])
            Path("pids").write_text(f"{os.getpid()} {child.pid}")
            __import__("re").match("(a+)+$", "a" * 60 + "b")
        if mode == "die":
            os._exit(3)
        return signal.alarm(0)  # as math-verify needs, it is on the main thread

    call = calls_to(judge, timeout_s=1, processes=True)
    hanging = asyncio.create_task(call("hang"))
    while not Path("pids").exists() or not Path("pids").read_text():
        await asyncio.sleep(0.01)
    family = [psutil.Process(int(pid)) for pid in Path("pids").read_text().split()]
    with pytest.raises(UserCodeError, match="no result in 1 s"):
        await hanging
    with pytest.raises(UserCodeError, match="died, with status 3"):
        await call("die")
    assert await call("fine") == 0
    assert not any(map(is_alive, family))


async def test_what_no_worker_can_load_is_refused_with_its_cause(calls_to):
    lock = threading.Lock()
    with pytest.raises(InputError, match=r"judger\.processes .*lock"):
        calls_to(lambda: lock, processes=True)

    class Unloadable:
        def __reduce__(self):
            return __import__, ("no_such_module",)

    with pytest.raises(RunError, match="did not start: ModuleNotFoundError"):
        await calls_to(Unloadable(), processes=True)()

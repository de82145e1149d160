import asyncio
import os
import signal
import threading

import pytest

from xdapo.utils.tasks import run_blocking, run_to_completion


async def test_work_that_must_complete_outlasts_any_number_of_cancellations():
    release, done = asyncio.Event(), []

    async def work():
        await release.wait()
        done.append(True)

    task = asyncio.create_task(run_to_completion(work()))
    for _ in range(3):
        await asyncio.sleep(0)
        task.cancel()
    await asyncio.sleep(0)
    assert not task.done()
    release.set()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert done


async def interrupted(clean_up):
    try:
        os.kill(os.getpid(), signal.SIGINT)
        await asyncio.sleep(30)
    finally:
        await clean_up()


def test_ctrl_c_waits_for_the_clean_up_and_does_not_hide_its_failure():
    async def fail():
        await asyncio.sleep(0.01)
        raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        run_blocking(interrupted(fail))


def test_a_second_ctrl_c_returns_at_once_while_the_clean_up_goes_on():
    release, cleaned = threading.Event(), threading.Event()

    async def slowly():
        asyncio.get_running_loop().call_later(0.05, os.kill, os.getpid(), signal.SIGINT)
        await asyncio.to_thread(release.wait)
        cleaned.set()

    with pytest.raises(KeyboardInterrupt):
        run_blocking(interrupted(slowly))
    assert not cleaned.is_set()
    release.set()
    assert cleaned.wait(10)

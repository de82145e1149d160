"""Runs coroutines so that an interruption never leaves their work half done."""

import asyncio
import contextvars
import logging
import threading
from collections.abc import Awaitable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

_POLL_S = 0.1  # a signal that another thread receives does not wake a thread that waits on a lock

log = logging.getLogger(__name__)


async def run_to_completion(work: Awaitable[T]) -> T:
    """Awaits `work` to its end. A cancellation meanwhile takes effect only after that."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        while not task.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([task])
        task.result()  # its own failure says more than the cancellation does
        raise


async def cancel_all(*tasks: asyncio.Future[Any]) -> None:
    """Cancels the tasks and waits for them to end, however they do."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine on a thread of its own, since the caller's may have a loop running.

    Ctrl-C cancels the coroutine, and is raised again once that has cleaned up. A second Ctrl-C is
    raised at once, and the clean-up goes on in the background.
    """
    stop: Future[None] = Future()  # cancelling it, from any thread, cancels the work
    outcome: Future[T] = Future()
    ended = threading.Event()

    async def cancellable() -> T:
        task = asyncio.create_task(work)
        request = asyncio.wrap_future(stop)
        request.add_done_callback(lambda _: task.cancel())
        try:
            return await task
        finally:
            request.cancel()

    def serve() -> None:
        try:
            outcome.set_result(asyncio.run(cancellable()))
        except BaseException as error:
            outcome.set_exception(error)
        ended.set()

    def wait() -> None:
        while not ended.wait(_POLL_S):
            pass

    context = contextvars.copy_context()
    thread = threading.Thread(target=context.run, args=(serve,), name="xdapo-loop", daemon=True)
    try:
        thread.start()
        wait()
    except KeyboardInterrupt:
        stop.cancel()
        log.warning("stopping; a second signal does not wait for the run to be saved")
        wait()
        if not isinstance(outcome.exception(), Exception):  # or else that failure is the news
            raise KeyboardInterrupt from None
    return outcome.result()

"""Runs coroutines so that an interruption never leaves their work half done."""

import asyncio
import logging
import signal
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")

_POLL_S = 0.1  # a signal that another thread receives does not wake the main one
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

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
    """Runs a coroutine on this thread or, if that has a loop running already, on another.

    Ctrl-C cancels the coroutine, and is raised again once that has cleaned up. A second Ctrl-C is
    raised at once, and the clean-up goes on in the background.
    """
    loop = asyncio.new_event_loop()
    task = loop.create_task(work)

    async def wait() -> None:
        while not task.done():
            await asyncio.wait([task], timeout=_POLL_S)

    def finish() -> None:
        with asyncio.Runner(loop_factory=lambda: loop):  # it tidies up and closes the loop
            loop.run_until_complete(wait())

    def cancel() -> None:
        log.warning("stopping; a second signal does not wait for the run to be saved")
        task.cancel()

    background = threading.Thread(target=finish, name="xdapo-loop", daemon=True)
    with _first_interrupt_calls(lambda: loop.call_soon_threadsafe(cancel)) as interrupted:
        if _has_running_loop():
            background.start()
            while background.is_alive():
                background.join(_POLL_S)
        else:  # here, since async judgers may need the main thread, as signal.alarm does
            try:
                loop.run_until_complete(wait())
            except KeyboardInterrupt:
                if not interrupted.is_set():
                    task.cancel()
                background.start()
                raise
    if not background.ident:
        finish()
    if task.cancelled() or (interrupted.is_set() and not task.exception()):
        raise KeyboardInterrupt
    return task.result()


def _has_running_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


@contextmanager
def _first_interrupt_calls(action: Callable[[], object]) -> Iterator[threading.Event]:
    """Calls `action` in place of the first KeyboardInterrupt that a signal's handler raises."""
    interrupted = threading.Event()
    handlers = {}
    if threading.current_thread() is threading.main_thread():
        handlers = {n: handler for n in _SIGNALS if callable(handler := signal.getsignal(n))}

    def handle(number: int, frame: FrameType | None) -> None:
        try:
            handlers[signal.Signals(number)](number, frame)
        except KeyboardInterrupt:
            if interrupted.is_set():
                raise
            interrupted.set()
            with suppress(RuntimeError):  # the loop has just closed
                action()

    for number in handlers:
        signal.signal(number, handle)
    try:
        yield interrupted
    finally:
        for number, handler in handlers.items():
            if signal.getsignal(number) is handle:  # or else the handler has chosen its successor
                signal.signal(number, handler)

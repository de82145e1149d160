"""Ends a launcher that a user's function has frozen, and says at which line.

A call that keeps the GIL, as a slow regex does, stops every other thread and all signal handlers.
One that blocks the event loop stops every deadline. So another process, `watchdog_process.py`,
listens for heartbeats, which stop in both cases. The journal makes its kill safe.
"""

import faulthandler
import json
import os
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from xdapo.user_code.errors import LIBRARIES, logging_errors_to

GRACE_S = 15.0  # how long after its timeout a call that still runs may hold up the run
_BEAT_S = 0.5


@dataclass(frozen=True, eq=False)
class _WatchedCall:
    limit_s: float
    advice: str
    blocks_loop: Callable[[], bool]


class _Watchdog:
    """Starts the other process, and sends it heartbeats from a thread."""

    def __init__(self, log_file: Path | None) -> None:
        self._directory: str | None = None  # as it was before the running calls
        self._calls: set[_WatchedCall] = set()
        self.resources = ExitStack()
        self._log_file = log_file
        self._loop_thread = threading.current_thread()
        self._process: subprocess.Popen[bytes] | None = None
        self._has_wakeup_fd = False
        self._sent_limit_s = 0.0
        self._sending = threading.Lock()

    def add(self, call: _WatchedCall) -> None:
        self._directory = self._directory or os.getcwd()
        self._calls.add(call)
        if call.limit_s > self._sent_limit_s:  # now, since the call may freeze us at once
            self._beat()

    def remove(self, call: _WatchedCall) -> None:
        self._calls.discard(call)
        if not self._calls:  # or another call may still need the directory that it went to
            self._restore_directory()

    def _restore_directory(self) -> None:
        if self._directory:
            os.chdir(self._directory)
        self._directory = None

    def start(self) -> None:
        # Signal numbers and stack dumps are both written by C code, which needs no GIL.
        theirs, ours = os.pipe()
        os.set_blocking(ours, False)
        script = Path(__file__).with_name("watchdog_process.py")
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", script, str(theirs), self._log_file or "", *LIBRARIES],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs],
            start_new_session=True,
        )
        self.resources.callback(self._close_pipe, theirs, ours)
        self.resources.enter_context(self._process)
        self.resources.callback(self._process.kill)
        faulthandler.register(signal.SIGURG, ours)
        self.resources.callback(faulthandler.unregister, signal.SIGURG)
        if self._loop_thread is threading.main_thread():
            previous = signal.set_wakeup_fd(ours, warn_on_full_buffer=False)
            if previous != -1:  # the caller's own loop needs it
                signal.set_wakeup_fd(previous)
            self._has_wakeup_fd = previous == -1
        self.resources.callback(self._restore_directory)
        stopped = threading.Event()
        self.resources.callback(stopped.set)
        threading.Thread(
            target=self._keep_beating, args=(stopped,), name="xdapo-watchdog", daemon=True
        ).start()

    def _keep_beating(self, stopped: threading.Event) -> None:
        blocked_before: set[_WatchedCall] = set()
        while not stopped.wait(_BEAT_S):
            blocking = {call for call in list(self._calls) if call.blocks_loop()}
            if not blocking & blocked_before or self._is_in_debugger():
                self._beat()
            blocked_before = blocking

    def _beat(self) -> None:
        """Says how long a silence may last: as long as the slowest running call may take."""
        assert self._process and self._process.stdin
        with self._sending, suppress(OSError, ValueError):
            call = max(list(self._calls), key=lambda call: call.limit_s, default=None)
            self._sent_limit_s = call.limit_s if call else 0.0
            beat = [call.limit_s, call.advice] if call else [None, ""]
            self._process.stdin.write(json.dumps(beat).encode() + b"\n")

    def _is_in_debugger(self) -> bool:
        innermost = sys._current_frames().get(self._loop_thread.ident or 0)
        stack = traceback.walk_stack(innermost) if innermost else ()
        return any(frame.f_trace for frame, _ in stack)

    def _close_pipe(self, *ends: int) -> None:
        if self._has_wakeup_fd:
            if threading.current_thread() is not threading.main_thread():
                return  # after a second Ctrl-C: signals still write to it, so it must stay open
            signal.set_wakeup_fd(-1)
        for end in ends:
            os.close(end)


_watchdog: ContextVar[_Watchdog | None] = ContextVar("watchdog", default=None)


@contextmanager
def guarding_user_code(logs: Path | None) -> Iterator[None]:
    """Watches the user's functions that this block and its tasks call, and logs their errors."""
    log_file = logs.absolute() / "user_code.log" if logs else None
    watchdog = _Watchdog(log_file)
    token = _watchdog.set(watchdog)
    try:
        with logging_errors_to(log_file), watchdog.resources:
            watchdog.start()
            yield
    finally:
        _watchdog.reset(token)


@contextmanager
def watched(timeout_s: float, advice: str, blocks_loop: Callable[[], bool]) -> Iterator[None]:
    """Watches one call, and afterwards undoes any change of the working directory."""
    if not (watchdog := _watchdog.get()):
        yield
        return
    call = _WatchedCall(timeout_s + GRACE_S, advice, blocks_loop)
    watchdog.add(call)
    try:
        yield
    finally:
        watchdog.remove(call)

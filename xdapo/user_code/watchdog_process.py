"""Kills its parent, the launcher, once a user's function has silenced it. See `watchdog.py`.

It imports only the standard library, so that it starts at once. Standard input brings heartbeats.
The pipe that the first argument names brings the launcher's signals and stack dumps.
"""

import json
import os
import re
import select
import signal
import sys
from contextlib import suppress

_TICK_S = 0.25
_AFTER_SIGNALS_S = 2.0  # of silence, once the user has sent two
_STOP_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_CALLERS = "_in_user_"  # how the names of the functions that call the user's begin


def user_lines(dump: str, libraries: tuple[str, ...]) -> list[str]:
    """Returns the user's line in each thread of a stack dump that is within a user's function."""
    lines = []
    for thread in dump.split("most recent call first"):
        frames = _FRAME.findall(thread)
        callers = [n for n, (_, _, name) in enumerate(frames) if name.startswith(_CALLERS)]
        if callers and (called := frames[: callers[0]] or frames[:1]):
            own = (frame for frame in called if not frame[0].startswith(libraries))
            file, line, _ = next(own, called[-1])
            lines.append(f"{file}, line {line}")
    return list(dict.fromkeys(lines))


def _is_suspended(launcher: int) -> bool:
    """Returns whether it is stopped, as by Ctrl-Z. It could crash in a dump as it goes on."""
    with suppress(OSError), open(f"/proc/{launcher}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].split()[0] in (b"T", b"t")
    return False


def _take_dump(launcher: int, pipe: int) -> str:
    os.kill(launcher, signal.SIGURG)
    dump = b""
    while select.select([pipe], [], [], 1.0)[0] and (part := os.read(pipe, 1 << 16)):
        dump += part
    return dump.decode(errors="replace")


def _kill(launcher: int, message: str, log_file: str, dump: str) -> None:
    with suppress(OSError):
        os.makedirs(os.path.dirname(log_file), exist_ok=True)
        with open(log_file, "a") as file:
            file.write(f"{message}\n{dump}\n")
    with suppress(OSError):
        print(f"\nxdapo: {message}", file=sys.stderr, flush=True)
    os.kill(launcher, signal.SIGKILL)


def main() -> None:
    launcher, pipe, log_file, libraries = os.getppid(), int(sys.argv[1]), sys.argv[2], sys.argv[3:]
    limit_s, advice, silent_s, signals, unread = None, "", 0.0, 0, b""
    while os.getppid() == launcher:
        ready = select.select([0, pipe], [], [], _TICK_S)[0]
        if pipe in ready:
            signals += sum(number in _STOP_SIGNALS for number in os.read(pipe, 1 << 16))
        if 0 in ready:
            if not (received := os.read(0, 1 << 16)):
                return
            *beats, unread = (unread + received).split(b"\n")
            if beats:
                (limit_s, advice), silent_s, signals = json.loads(beats[-1]), 0.0, 0
        elif _is_suspended(launcher):
            silent_s = 0.0
        elif not ready:
            silent_s += _TICK_S  # counted, not clocked, so that a laptop's sleep adds nothing
        is_told_to_stop = signals > 1 and silent_s > _AFTER_SIGNALS_S
        if is_told_to_stop or (limit_s and silent_s > limit_s):
            dump = _take_dump(launcher, pipe)
            lines = user_lines(dump, tuple(libraries))
            # A launcher that has just gone on beats again.
            if (lines or is_told_to_stop) and not select.select([0], [], [], 0)[0]:
                place = f", in your function at {' or '.join(lines[:3])}" if lines else ""
                message = (
                    f"the launcher has been frozen for {silent_s:.0f} s{place}. The run is ended, "
                    f"and the same command resumes it. {advice}"
                )
                _kill(launcher, message.strip(), log_file, dump)
                return
            silent_s = 0.0


if __name__ == "__main__":
    main()

"""Processes that take turns of a few seconds, so that a machine's drift in speed falls on all."""

import json
import select
import signal
import subprocess
import sys
import time


def tell_parent(event, **figures):
    """A step lies between "begin" and "end", and "figures" adds to it. Others end the turn."""
    print(f"\n@{json.dumps({'event': event, **figures})}", flush=True)


class Side:
    """Runs a script only during its turns, with a clock that does the same."""

    def __init__(self, script, turn_s, **settings):
        self.steps, self.is_done = [], False
        command = [sys.executable, script, json.dumps(settings)]
        self._process = subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0)
        self._process.send_signal(signal.SIGSTOP)
        self._turn_s, self._clock, self._began = turn_s, 0.0, 0.0

    def take_turn(self):
        """Returns the event that ended it, if one did."""
        self._process.send_signal(signal.SIGCONT)
        started, event = time.perf_counter(), None
        while not event and (left := started + self._turn_s - time.perf_counter()) > 0:
            if select.select([self._process.stdout], [], [], left)[0]:
                if not (line := self._process.stdout.readline()):
                    if self._process.wait():
                        sys.exit(f"failed: {self._process.args}")
                    self.is_done = True
                    return None
                if line.startswith(b"@"):
                    event = self._hear(time.perf_counter() - started, **json.loads(line[1:]))
        self._process.send_signal(signal.SIGSTOP)
        self._clock += time.perf_counter() - started
        return event

    def _hear(self, into_turn, event, **figures):
        if event == "begin":
            self._began = self._clock + into_turn
        elif event == "end":
            self.steps.append({"s": round(self._clock + into_turn - self._began, 2), **figures})
        elif event == "figures":
            self.steps[-1] |= figures
        else:
            return event
        return None

    def close(self):
        self._process.kill()
        self._process.wait()


def take_turns(sides, on_event=None):
    try:
        while running := [side for side in sides if not side.is_done]:
            for side in running:
                if side.take_turn():
                    on_event(side)
    finally:
        for side in sides:
            side.close()

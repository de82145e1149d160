"""What standard error shows: notices, a line for each step, and the progress within a step."""

import asyncio
import logging
import re
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from statistics import fmean
from typing import Any, TextIO, cast

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from xdapo.config import Experiment
from xdapo.types import Metrics


class _StandardError:
    """Writes to standard error, and survives a reader that has gone, like `tee` after Ctrl-C."""

    def write(self, text: str) -> None:
        with suppress(OSError):
            self._stream().write(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream().flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream(), name)

    def _stream(self) -> Any:
        """Returns the real stream: a live bar swaps in a proxy that prints through this console."""
        return getattr(sys.stderr, "rich_proxied_file", sys.stderr)


console = Console(
    file=cast(TextIO, _StandardError()),
    markup=False,
    highlight=False,
    emoji=False,
    soft_wrap=True,
    # A notebook gets plain lines. Its kernel claims to be a terminal, but cannot redraw a bar.
    force_jupyter=False,
    force_terminal=False if Console().is_jupyter else None,
)

_QUIET_S = 30.0  # off a terminal, how long one activity may last before a line tells of it
_YEARS_S = 1e8
_STEP_FIGURES = (
    ("rollout/accuracy", "accuracy {:.0%}"),
    ("rollout/reward", "reward {:.2f}"),
    ("rollout/mean_tokens", "length {:.0f}"),
    ("rollout/groups_kept", "kept {:.0f}"),
    ("rollout/groups_judged", "of {:.0f}"),
    ("rollout/rested", "rested {:.0f}"),
    ("train/teacher_kl", "teacher KL {:.3g}"),
    ("train/entropy", "entropy {:.2f}"),
    ("train/grad_norm", "grad {:.2g}"),
    ("staleness/max", "age {:.0f}"),
    ("time/step_s", "{:.1f} s"),
)
_EVAL_FIGURES = (
    ("accuracy", "accuracy {:.1%}"),
    ("accuracy_low", "({:.1%}"),
    ("accuracy_high", "to {:.1%})"),
    ("reward", "reward {:.2f}"),
    ("mean_tokens", "length {:.0f}"),
    ("cut_off", "cut off {:.0%}"),
    ("no_answer", "no answer {:.0%}"),
)
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def say(text: str, style: str | None = None) -> None:
    """Prints a message. Terminal codes in a response or file that it quotes are shown as text."""
    console.print(_CONTROLS.sub(lambda mark: ascii(mark[0])[1:-1], text), style=style)


def show_config(experiment: Experiment) -> None:
    """Prints the name of a loaded config, which of its sizes was chosen, and its overrides."""
    say(f"{experiment.name}: {experiment._size}" if experiment._size else experiment.name)
    for override in experiment._overrides:
        say(f"override: {override}")


def show_evaluation(title: str, figures: Metrics) -> None:
    """Prints one evaluation set's scores as a line."""
    k, figures = figures["samples"], _without_unread_accuracy(figures, "")
    figures["no_answer"] = figures["no_answer"] or None  # many judgers never look for one
    votes = tuple((key, key + " {:.1%}") for key in (f"pass@{k}", f"maj@{k}"))
    say(f"{title}  {_figures(_EVAL_FIGURES[:3] + votes + _EVAL_FIGURES[3:], figures)}", "bold")


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            say(f"warning: {record.getMessage()}", style="yellow")
        else:
            say(record.getMessage())


def show_notices() -> None:
    """Sends the package's log to standard error, unless the user has given it a handler."""
    logger = logging.getLogger("xdapo")
    if not logger.handlers:
        logger.addHandler(_ConsoleHandler())
        logger.propagate = False
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)


class ProgressDisplay:
    """Shows what a run is doing: by a live bar on a terminal, and elsewhere by occasional lines."""

    def __init__(self) -> None:
        self._durations: deque[float] = deque(maxlen=10)
        self._bar = Progress(
            SpinnerColumn(),
            TextColumn("step {task.completed}/{task.total}"),
            BarColumn(bar_width=20),
            TimeElapsedColumn(),
            TextColumn("{task.fields[left]}"),
            TextColumn("{task.description}"),
            console=console,
            transient=True,
            refresh_per_second=2,
        )
        self._task = self._bar.add_task("", left="")
        self._next_line: asyncio.TimerHandle | None = None

    def start_bar(self, step: int, total_steps: int) -> None:
        self._bar.update(self._task, completed=step, total=total_steps)
        if console.is_terminal:
            self._bar.start()

    def close(self) -> None:
        if self._next_line:
            self._next_line.cancel()
        if self._bar.live.is_started:
            self._bar.stop()

    def set_activity(self, activity: str, describe: Callable[[], str] | None = None) -> None:
        """Names what the run does from now on. `describe` says how far that has come."""
        self._bar.update(self._task, description=activity)
        if self._bar.live.is_started:
            return
        loop, started = asyncio.get_running_loop(), time.monotonic()

        def print_line() -> None:
            line = f"{activity} for {timedelta(seconds=round(time.monotonic() - started))}"
            say(f"{line}: {describe()}" if describe else line)
            self._next_line = loop.call_later(_QUIET_S, print_line)

        if self._next_line:
            self._next_line.cancel()
        self._next_line = loop.call_later(_QUIET_S, print_line)

    def show_step(self, step: int, total_steps: int, metrics: Metrics) -> None:
        """Prints a step's line, and estimates the time left from the last few steps."""
        self._durations.append(metrics["time/step_s"] or 0.0)
        seconds = fmean(self._durations) * (total_steps - step)
        left = f"{timedelta(seconds=round(seconds))} left" if seconds < _YEARS_S else "years left"
        self._bar.update(self._task, completed=step, total=total_steps, left=left)
        metrics = _without_unread_accuracy(metrics, "rollout/")
        if metrics.get("rollout/accuracy") is not None:
            metrics["rollout/reward"] = None  # one of the two is enough
        line = f"step {step}/{total_steps}  {_figures(_STEP_FIGURES, metrics)}"
        console.print(line if console.is_terminal else f"{line}  {left}")


def _without_unread_accuracy(metrics: Metrics, prefix: str) -> Metrics:
    """Hides the accuracy if all was cut off: the judger, never called, may not give one at all."""
    if metrics.get(f"{prefix}cut_off") != 1 or metrics.get(f"{prefix}accuracy"):
        return dict(metrics)
    hidden = tuple(prefix + name for name in ("accuracy", "pass@", "maj@"))
    return {key: value for key, value in metrics.items() if not key.startswith(hidden)}


def _figures(forms: tuple[tuple[str, str], ...], metrics: Metrics) -> str:
    shown = [form.format(metrics[key]) for key, form in forms if metrics.get(key) is not None]
    return "  ".join(shown).replace("  of ", " of ").replace("  (", " (").replace("  to ", " to ")

"""What the terminal shows: a line for each step, and on a real terminal a live progress bar."""

import logging
import re
import sys
from collections import deque
from contextlib import suppress
from datetime import timedelta
from statistics import fmean
from typing import Any, TextIO, cast

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from xdapo.types import Metrics


class _StandardError:
    """A reader that has gone away, such as `tee` after Ctrl-C, must not cost the run."""

    def write(self, text: str) -> None:
        with suppress(OSError):
            self._stream().write(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream().flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream(), name)

    def _stream(self) -> Any:
        """While its bar is live, rich puts a proxy there that prints through this console."""
        return getattr(sys.stderr, "rich_proxied_file", sys.stderr)


console = Console(
    file=cast(TextIO, _StandardError()), markup=False, highlight=False, emoji=False, soft_wrap=True
)

_STEP_FIGURES = (
    ("rollout/accuracy", "accuracy {:.0%}"),
    ("rollout/mean_tokens", "length {:.0f}"),
    ("rollout/groups_kept", "kept {:.0f}"),
    ("rollout/groups_judged", "of {:.0f}"),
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
    """A message may quote a response or a file, whose terminal codes are shown and not obeyed."""
    console.print(_CONTROLS.sub(lambda mark: ascii(mark[0])[1:-1], text), style=style)


def show_evaluation(title: str, figures: Metrics) -> None:
    k = figures["samples"]
    votes = tuple((key, key + " {:.1%}") for key in (f"pass@{k}", f"maj@{k}"))
    say(f"{title}  {_figures(_EVAL_FIGURES[:3] + votes + _EVAL_FIGURES[3:], figures)}", "bold")


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            say(f"warning: {record.getMessage()}", style="yellow")
        else:
            say(record.getMessage())


def show_notices() -> None:
    """Sends the package's log to standard error."""
    logger = logging.getLogger("xdapo")
    logger.handlers = [_Notices()]
    logger.setLevel(logging.INFO)
    logger.propagate = False


class Display:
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

    def start(self, step: int, total_steps: int) -> None:
        self._bar.update(self._task, completed=step, total=total_steps)
        if console.is_terminal:
            self._bar.start()

    def stop(self) -> None:
        if console.is_terminal:
            self._bar.stop()

    def doing(self, activity: str) -> None:
        self._bar.update(self._task, description=activity)

    def step(self, step: int, total_steps: int, metrics: Metrics) -> None:
        self._durations.append(metrics["time/step_s"] or 0.0)
        left = f"{timedelta(seconds=round(fmean(self._durations) * (total_steps - step)))} left"
        self._bar.update(self._task, completed=step, total=total_steps, left=left)
        line = f"step {step}/{total_steps}  {_figures(_STEP_FIGURES, metrics)}"
        console.print(line if console.is_terminal else f"{line}  {left}")


def _figures(forms: tuple[tuple[str, str], ...], metrics: Metrics) -> str:
    shown = [form.format(metrics[key]) for key, form in forms if metrics.get(key) is not None]
    return "  ".join(shown).replace("  of ", " of ").replace("  (", " (").replace("  to ", " to ")

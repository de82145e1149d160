"""All that only shows a run: the terminal, its status, the trackers and `dashboard.html`.

A fault in any of them is a warning, and training goes on.
"""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

from xdapo.checkpoint.folder import RunFolder
from xdapo.config import Trackers
from xdapo.errors import format_error
from xdapo.monitor.console import ProgressDisplay
from xdapo.monitor.dashboard.reader import RunReader
from xdapo.monitor.dashboard.snapshot import snapshot
from xdapo.monitor.health import check_health, flatten_settings
from xdapo.monitor.metrics import has_evaluation
from xdapo.monitor.status import Status
from xdapo.monitor.trackers import TrackerWriter
from xdapo.types import Metrics
from xdapo.utils.disk import write_atomically
from xdapo.utils.threads import WorkThread

_QUIET_STEPS = 50  # before the same warning is printed again

log = logging.getLogger(__name__)


class Monitor:
    """Tells the user how the run is going, wherever they look."""

    def __init__(
        self, trackers: Trackers, folder: RunFolder, described: dict[str, Any], step: int
    ) -> None:
        """`described` is the experiment as config.json holds it, and `step` the last one done."""
        self._display = ProgressDisplay()
        self._folder = folder
        self._settings = flatten_settings(described)
        self._status = Status(folder.path)
        next_step = step + 1 if folder.rows else step
        self._trackers = TrackerWriter(trackers, folder.path, described, next_step)
        self._warned: dict[str, int] = {}  # the step at which each was last printed
        self._reader = RunReader(folder.path)
        self._page_thread = WorkThread("xdapo-dashboard")
        self._page_update: asyncio.Future[None] | None = None

    def start(self, step: int, total_steps: int) -> None:
        self._display.start_bar(step, total_steps)
        self._status.update(total_steps=total_steps)
        log.info("to watch it: xdapo dashboard %s", self._folder.path)

    def set_activity(self, activity: str, describe: Callable[[], str] | None = None) -> None:
        """Names what the run does from now on. `describe` says how far that has come."""
        self._display.set_activity(activity, describe)
        self._status.update(activity=activity)

    def show_step(self, step: int, total_steps: int, row: Metrics) -> None:
        """Prints a finished step's line, and any new warning about the run's health."""
        self._display.show_step(step, total_steps, row)
        self._status.update(total_steps=total_steps)
        self._warn(step, [*self._folder.rows, row])

    def _warn(self, step: int, rows: list[Metrics]) -> None:
        for name, text in check_health(rows, self._settings).items():
            if step >= self._warned.get(name, -_QUIET_STEPS) + _QUIET_STEPS:
                self._warned[name] = step
                log.warning("%s", text)

    def log_metrics(self, step: int, added: Metrics) -> None:
        """Sends the trackers what is new in a step's row of metrics.jsonl."""
        self._trackers.write(step, added)
        if has_evaluation(added):
            self._warn(step, self._folder.rows)
            self._update_page()

    async def close(self, error: BaseException | None) -> None:
        """Records how the run ended, and waits for the page and the trackers."""
        self._display.close()
        if error is None:
            self._status.end("finished")
        elif isinstance(error, asyncio.CancelledError):
            self._status.end("stopped")
        else:
            self._status.end("failed", str(error))
        await asyncio.gather(self._update_page(), self._trackers.close())
        self._page_thread.close()

    def _update_page(self) -> asyncio.Future[None]:
        """Rewrites dashboard.html in the background, in place of a rewrite that has not begun."""
        if self._page_update:
            self._page_update.cancel()
        self._page_update = self._page_thread.run(self._write_page)
        return self._page_update

    def _write_page(self) -> None:
        try:
            write_atomically(self._folder.path / "dashboard.html", [snapshot(self._reader)])
        except Exception as error:
            log.warning("dashboard.html is not up to date: %s", format_error(error).split(". ")[0])

"""All that only shows a run: the terminal, its status, the trackers and `dashboard.html`.

A fault in any of them is a warning, and training goes on.
"""

import asyncio
import logging
from typing import Any

from xdapo.checkpoint.folder import RunFolder
from xdapo.config import Experiment
from xdapo.errors import SignalError, describe
from xdapo.monitor.console import Display
from xdapo.monitor.dashboard.page import snapshot
from xdapo.monitor.dashboard.reader import RunReader
from xdapo.monitor.health import check_health, dotted
from xdapo.monitor.status import Status
from xdapo.monitor.trackers import TrackerWriter
from xdapo.types import Metrics
from xdapo.utils.disk import write_whole
from xdapo.utils.threads import WorkThread

_QUIET_STEPS = 50  # before the same warning is printed again

log = logging.getLogger(__name__)


class Monitor:
    def __init__(
        self, experiment: Experiment, folder: RunFolder, described: dict[str, Any], step: int
    ) -> None:
        self.display = Display()
        self._folder = folder
        self._settings = dotted(described)
        self._status = Status(folder.path)
        self._trackers = TrackerWriter(
            experiment.trackers, folder.path, described, step + bool(folder.rows)
        )
        self._warned: dict[str, int] = {}  # the step at which each was last printed
        self._reader = RunReader(folder.path)
        self._painter = WorkThread("xdapo-dashboard")
        self._page: asyncio.Future[None] | None = None

    def start(self, step: int, total_steps: int) -> None:
        self.display.start(step, total_steps)
        self._status.update(total_steps=total_steps)
        log.info("to watch it: xdapo dashboard %s", self._folder.path)

    def doing(self, activity: str) -> None:
        self.display.doing(activity)
        self._status.update(activity=activity)

    def trained(self, step: int, total_steps: int, row: Metrics) -> None:
        self.display.step(step, total_steps, row)
        self._status.update(total_steps=total_steps)
        for name, text in check_health([*self._folder.rows, row], self._settings).items():
            if step >= self._warned.get(name, -_QUIET_STEPS) + _QUIET_STEPS:
                self._warned[name] = step
                log.warning("%s", text)

    def reported(self, step: int, added: Metrics) -> None:
        """`added` is what is new in that step's row of metrics.jsonl."""
        self._trackers.write(step, added)
        if "eval/reward" in added:
            self._repaint()

    async def end(self, error: BaseException | None) -> None:
        state = "stopped" if isinstance(error, SignalError) else "failed" if error else "finished"
        self._status.end(state, str(error) if state == "failed" else None)
        await asyncio.gather(self._repaint(), self._trackers.close())
        self._painter.close()

    def _repaint(self) -> asyncio.Future[None]:
        """Training does not wait for it. One that has not begun gives way to the newer."""
        if self._page:
            self._page.cancel()
        self._page = self._painter.run(self._write_page)
        return self._page

    def _write_page(self) -> None:
        try:
            write_whole(self._folder.path / "dashboard.html", [snapshot(self._reader)])
        except Exception as error:
            log.warning("dashboard.html is not up to date: %s", describe(error).split(". ")[0])

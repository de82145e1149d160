"""The limits that episodes run within: how many are open at once, and how many may fail."""

import asyncio
from collections.abc import Awaitable, Callable

from xdapo.envs.agent_loop import RolloutJob
from xdapo.user_code.error_rate import ErrorRate
from xdapo.user_code.errors import UserCodeError, report


class EpisodeLimits:
    """Runs the episodes of training, or those of evaluation.

    The two cannot share their places: a paused episode keeps its own through an evaluation.
    """

    def __init__(self, what: str, max_open: int, error_rate: ErrorRate) -> None:
        self._what = what
        self._places = asyncio.Semaphore(max_open)
        self._error_rate = error_rate
        self._running: set[asyncio.Future[None]] = set()

    async def run(self, job: RolloutJob, play: Callable[[RolloutJob], Awaitable[None]]) -> None:
        """Plays an episode once there is room. If it fails, its rollout gets the error."""
        ended = asyncio.get_running_loop().create_future()
        self._running.add(ended)
        try:
            async with self._places:
                await play(job)
        except UserCodeError as error:
            report(self._what, error)
            job.rollout.error = str(error)
            job.on_progress()
        finally:
            self._running.remove(ended)
            ended.set_result(None)
        self._error_rate.add([job.rollout.error], "episodes")

    async def wait_closed(self) -> None:
        """Waits for the cancelled episodes, which may still be closing their environments."""
        if self._running:
            await asyncio.wait(self._running)

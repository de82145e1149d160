"""The async front of an engine. It steps a backend's scheduler on the compute thread.

The serving task lives while there are requests, and waits for the scheduler's steps.
`generate` waits for its job to finish, for `interrupt`, or for a fault or stall of a step.
"""

import asyncio
import time
from typing import Protocol

import torch

from xdapo.engine.job import Job
from xdapo.engine.protocol import Request
from xdapo.engine.step_costs import StepCostRecorder
from xdapo.errors import StallError, XdapoError, format_error
from xdapo.types import Generation
from xdapo.utils.threads import WorkThread

_TURN_S = 0.1  # after this long, other work on the compute thread gets its turn


class Scheduler(Protocol):
    """Decides which jobs run in each step of a backend, and runs that step."""

    def step(self, arrivals: list[Job]) -> list[Job]:
        """Queues the new jobs, extends the running ones, and returns those that finished."""

    def clear(self) -> None:
        """Forgets every job and all that was cached for it."""


class ServingEngine:
    """Implements `Engine` on top of a scheduler.

    A step that takes over `stall_s` or raises an `XdapoError` fails every request. After any other
    error, the requests return the tokens that they have, and the engine goes on.
    """

    def __init__(self, scheduler: Scheduler, thread: WorkThread, stall_s: float) -> None:
        self.cost_recorder = StepCostRecorder()
        self._scheduler = scheduler
        self._thread = thread
        self._stall_s = stall_s
        self._version = 0  # of the weights
        self._results: dict[Job, asyncio.Future[Generation]] = {}
        self._arrivals: list[Job] = []
        self._interrupted = False
        self._serving_task: asyncio.Task[None] | None = None

    async def generate(self, request: Request) -> Generation:
        job = Job(request)
        result = self._results[job] = asyncio.get_running_loop().create_future()
        self._arrivals.append(job)
        if self._serving_task is None or self._serving_task.done():
            self._serving_task = asyncio.create_task(self._serve())
        return await result

    async def interrupt(self) -> None:
        self._interrupted = True
        try:
            if self._serving_task:
                await asyncio.shield(self._serving_task)
        finally:
            self._interrupted = False
        self._return_all()

    async def begin_version(self, version: int) -> None:
        """Interrupts all requests, and labels later tokens with this version of the weights."""
        await self.interrupt()
        self._version = version

    async def close(self) -> None:
        if self._serving_task:
            self._serving_task.cancel()
            await asyncio.gather(self._serving_task, return_exceptions=True)

    async def _serve(self) -> None:
        while self._results and not self._interrupted:
            arrivals, self._arrivals = self._arrivals, []
            step = self._thread.run(self._run_steps, arrivals, list(self._results))
            done, _ = await asyncio.wait([step], timeout=_TURN_S + self._stall_s)
            if not done:
                self._fail_all(
                    StallError(f"the engine stalled for {self._stall_s:g} s (engine.stall_s)")
                )
            elif isinstance(error := step.exception(), XdapoError):
                self._fail_all(error)
            elif error:
                message = format_error(error)
                if isinstance(error, torch.OutOfMemoryError):
                    message += "; lower engine.memory_fraction"
                self._return_all(message)
            else:
                for job in step.result():
                    self._return(job)

    def _run_steps(self, arrivals: list[Job], jobs: list[Job]) -> list[Job]:
        """Steps the scheduler until the event loop has a part to play, and returns finished jobs.

        Going back to the loop after each step would cost more than a small batch's tokens do.
        """
        now = time.perf_counter()
        deadline = now + _TURN_S
        while True:
            finished = self._scheduler.step(arrivals)
            started, now, arrivals = now, time.perf_counter(), []
            self.cost_recorder.add(jobs, now - started)
            if finished or self._arrivals or self._interrupted or now > deadline:
                return finished

    def _return(self, job: Job, error: str | None = None) -> None:
        result = self._results.pop(job)
        if not result.cancelled():
            result.set_result(job.generation(self._version, error))

    def _return_all(self, error: str | None = None) -> None:
        """Makes every request return the tokens that it has, and clears the scheduler."""
        for job in list(self._results):
            self._return(job, error)
        self._arrivals = []
        self._scheduler.clear()

    def _fail_all(self, error: XdapoError) -> None:
        for result in self._results.values():
            if not result.cancelled():
                result.set_exception(error)
        self._results, self._arrivals = {}, []

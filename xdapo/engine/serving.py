"""An engine's async face: it steps a batcher, the embedded one or vLLM's, on the compute thread.

The serving task lives while there are requests, and waits for each step of the batcher.
`generate` waits for its job to finish, for `interrupt`, or for a fault or stall of a step.
"""

import asyncio
import time
from typing import Protocol

import torch

from xdapo.engine.job import Job
from xdapo.engine.meter import Meter
from xdapo.engine.protocol import Request
from xdapo.errors import StallError, XdapoError, describe
from xdapo.types import Generation
from xdapo.utils.threads import WorkThread


class Scheduler(Protocol):
    def step(self, arrivals: list[Job]) -> list[Job]:
        """Extends the running jobs, and returns those that it finished."""

    def clear(self) -> None:
        """Forgets every job and all that was cached for it."""


class ServingEngine:
    def __init__(self, batcher: Scheduler, thread: WorkThread, stall_s: float) -> None:
        self.meter = Meter()
        self._batcher = batcher
        self._thread = thread
        self._stall_s = stall_s
        self._version = 0
        self._results: dict[Job, asyncio.Future[Generation]] = {}
        self._arrivals: list[Job] = []
        self._interrupted = False
        self._server: asyncio.Task[None] | None = None

    async def generate(self, request: Request) -> Generation:
        job = Job(request)
        result = self._results[job] = asyncio.get_running_loop().create_future()
        self._arrivals.append(job)
        if self._server is None or self._server.done():
            self._server = asyncio.create_task(self._serve())
        return await result

    async def interrupt(self) -> None:
        self._interrupted = True
        try:
            if self._server:
                await asyncio.shield(self._server)
        finally:
            self._interrupted = False
        self._return_all()

    async def begin_version(self, version: int) -> None:
        await self.interrupt()
        self._version = version

    async def close(self) -> None:
        if self._server:
            self._server.cancel()
            await asyncio.gather(self._server, return_exceptions=True)

    async def _serve(self) -> None:
        while self._results and not self._interrupted:
            arrivals, self._arrivals = self._arrivals, []
            started, held = time.perf_counter(), list(self._results)
            step = self._thread.run(self._batcher.step, arrivals)
            if not (await asyncio.wait([step], timeout=self._stall_s))[0]:
                self._fail_all(
                    StallError(f"the engine stalled for {self._stall_s:g} s (engine.stall_s)")
                )
            elif isinstance(error := step.exception(), XdapoError):
                self._fail_all(error)
            elif error:
                advice = "; lower engine.memory_fraction" * isinstance(
                    error, torch.OutOfMemoryError
                )
                self._return_all(describe(error) + advice)
            else:
                self.meter.add(held, time.perf_counter() - started)
                for job in step.result():
                    self._return(job)

    def _return(self, job: Job, error: str | None = None) -> None:
        result = self._results.pop(job)
        if not result.cancelled():
            result.set_result(job.generation(self._version, error))

    def _return_all(self, error: str | None = None) -> None:
        for job in list(self._results):
            self._return(job, error)
        self._arrivals = []
        self._batcher.clear()

    def _fail_all(self, error: XdapoError) -> None:
        for result in self._results.values():
            if not result.cancelled():
                result.set_exception(error)
        self._results, self._arrivals = {}, []

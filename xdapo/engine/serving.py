"""The embedded engine: the batcher, run on the trainer's own weights, behind an async face.

The serving task waits for a request, and then for each step of the batcher on the compute thread.
`generate` waits for its job to finish, for `interrupt`, or for a fault or stall of a step.
"""

import asyncio
from typing import Any

import torch
from torch import Tensor

from xdapo.config import Embedded
from xdapo.engine.batcher import Batcher, Decode, Job
from xdapo.engine.decoders import BatchedDecoder, Decoder, PlainDecoder
from xdapo.engine.protocol import Request
from xdapo.errors import StallError, XdapoError, describe
from xdapo.model.probe import fast_path_applies
from xdapo.rollout import Generation, Ids
from xdapo.threads import WorkThread


def choose_decoder(model: Any, config: Embedded, max_length: int) -> Decoder:
    def last_logits(sequences: list[Ids]) -> Tensor:
        decoder = BatchedDecoder(model, len(sequences), max(map(len, sequences)), 1.0)
        decoder.add([sequence[:-1] for sequence in sequences])
        return decoder.advance(list(range(len(sequences))), [int(s[-1]) for s in sequences])

    if fast_path_applies(model, "engine", last_logits):
        return BatchedDecoder(model, config.max_requests, max_length, config.memory_fraction)
    return PlainDecoder(model, config.max_requests)


class EmbeddedEngine:
    def __init__(
        self, decoder: Decoder, decode: Decode, thread: WorkThread, stall_s: float
    ) -> None:
        self._batcher = Batcher(decoder, decode)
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

    async def load(self, version: int) -> None:
        await self.interrupt()  # the weights are the trainer's own, so only the cache is stale
        self._version = version

    async def close(self) -> None:
        if self._server:
            self._server.cancel()
            await asyncio.gather(self._server, return_exceptions=True)

    async def _serve(self) -> None:
        while self._results and not self._interrupted:
            arrivals, self._arrivals = self._arrivals, []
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

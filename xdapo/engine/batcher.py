"""Continuous batching: each step admits what fits and gives every running request one token."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from xdapo.engine.decoders import Decoder
from xdapo.engine.protocol import Request, Sampling
from xdapo.engine.sampling import sample, uniform
from xdapo.rollout import Finish, Generation

Decode = Callable[[list[int]], str]

_SAMPLE_ROWS = 256  # bounds the [rows, vocabulary] tensors that sampling makes


@dataclass(eq=False)
class Job:
    request: Request
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish: Finish | None = None
    row: int = -1  # in the decoder

    @property
    def position(self) -> int:
        return len(self.request.response) + len(self.ids)

    def generation(self, version: int, error: str | None = None) -> Generation:
        ids, logprobs = np.array(self.ids, np.int32), np.array(self.logprobs, np.float32)
        return Generation(ids, logprobs, version, self.finish, error)


class Batcher:
    def __init__(self, decoder: Decoder, decode: Decode) -> None:
        self._decoder = decoder
        self._decode = decode
        self._waiting: defaultdict[int, list[Job]] = defaultdict(list)  # by group
        self._running: list[Job] = []

    @torch.inference_mode()
    def step(self, arrivals: list[Job]) -> list[Job]:
        """Returns the jobs that it finished."""
        for job in arrivals:
            self._waiting[job.request.group].append(job)
        logits = []
        if self._running:
            logits.append(self._advance())
        else:
            self._decoder.drop_rows()
        if admitted := self._admit():
            logits.append(self._prefill(admitted, first_row=sum(map(len, logits))))
        self._sample(torch.cat(logits) if len(logits) > 1 else logits[0])
        finished = [job for job in self._running if job.finish]
        self._running = [job for job in self._running if not job.finish]
        return finished

    def clear(self) -> None:
        self._waiting.clear()
        self._running = []
        self._decoder.release()

    def _advance(self) -> Tensor:
        rows: dict[tuple[int, int], int] = {}
        for job in self._running:
            job.row = rows.setdefault((job.row, job.ids[-1]), len(rows))
        return self._decoder.advance([parent for parent, _ in rows], [token for _, token in rows])

    def _admit(self) -> list[Job]:
        """Whole groups, so that each prompt is prefilled once; in parts only if one never fits."""
        capacity = self._decoder.capacity()
        room = capacity - len(self._running)
        admitted = []
        for group in sorted(self._waiting):
            jobs = self._waiting[group][:capacity]
            if len(jobs) > room:
                break
            del self._waiting[group][:capacity]
            if not self._waiting[group]:
                del self._waiting[group]
            admitted += jobs
            room -= len(jobs)
        return admitted

    def _prefill(self, jobs: list[Job], first_row: int) -> Tensor:
        rows: dict[bytes, int] = {}
        for job in jobs:
            sequence = np.concatenate([job.request.prompt, job.request.response])
            job.row = first_row + rows.setdefault(sequence.tobytes(), len(rows))
        self._running += jobs
        return self._decoder.add([np.frombuffer(sequence, np.int32) for sequence in rows])

    def _sample(self, logits: Tensor) -> None:
        alike: defaultdict[tuple[Sampling, bool], list[Job]] = defaultdict(list)
        for job in self._running:
            sampling = job.request.sampling
            alike[sampling, job.position >= sampling.min_tokens].append(job)
        for (sampling, may_stop), all_jobs in alike.items():
            for start in range(0, len(all_jobs), _SAMPLE_ROWS):
                jobs = all_jobs[start : start + _SAMPLE_ROWS]
                draws = [uniform(job.request.seed, job.position) for job in jobs]
                tokens, logprobs = sample(logits[[j.row for j in jobs]], draws, sampling, may_stop)
                for job, token, logprob in zip(
                    jobs, tokens.tolist(), logprobs.tolist(), strict=True
                ):
                    job.ids.append(token)
                    job.logprobs.append(logprob)
                    if may_stop and (token in sampling.stop_ids or self._ends_stop_string(job)):
                        job.finish = Finish.STOP
                    elif job.position >= sampling.max_tokens:
                        job.finish = Finish.LENGTH

    def _ends_stop_string(self, job: Job) -> bool:
        stops = job.request.sampling.stop_strings
        if not stops:
            return False
        reach = 1 + max(len(stop.encode()) for stop in stops)  # a token holds at least one byte
        tail = (job.request.response[-reach:].tolist() + job.ids[-reach:])[-reach:]
        before, now = self._decode(tail[:-1]), self._decode(tail)
        return any(now.count(stop) > before.count(stop) for stop in stops)

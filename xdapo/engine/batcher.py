"""Continuous batching: each step admits what fits and gives every running request one token."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from xdapo.engine.decoders import Decoder
from xdapo.engine.job import Decode, Job
from xdapo.engine.protocol import Sampling
from xdapo.engine.sampling import sample, uniform

_SAMPLE_ROWS = 256  # bounds the [rows, vocabulary] tensors that sampling makes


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
        self._hand_out_routes(admitted)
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

    def _hand_out_routes(self, admitted: list[Job]) -> None:
        by_row, prefilled = self._decoder.take_routes(), set(admitted)
        for job in self._running if by_row else ():
            if job.request.routed is not None:
                job.routes.append(by_row[job.row][job.request.routed if job in prefilled else 0 :])

    def _sample(self, logits: Tensor) -> None:
        alike: defaultdict[tuple[Sampling, bool], list[Job]] = defaultdict(list)
        for job in self._running:
            sampling = job.request.sampling
            alike[sampling, job.position >= sampling.min_tokens].append(job)
        for (sampling, may_stop), all_jobs in alike.items():
            for start in range(0, len(all_jobs), _SAMPLE_ROWS):
                jobs = all_jobs[start : start + _SAMPLE_ROWS]
                draws = [uniform(job.request.seed, job.position) for job in jobs]
                own = _take(logits, [job.row for job in jobs])
                tokens, logprobs = sample(own, draws, sampling, may_stop)
                for job, token, logprob in zip(
                    jobs, tokens.tolist(), logprobs.tolist(), strict=True
                ):
                    job.append(token, logprob, self._decode)


def _take(logits: Tensor, rows: list[int]) -> Tensor:
    """Without a copy once every job has a row of its own."""
    first, end = rows[0], rows[0] + len(rows)
    return logits[first:end] if rows == list(range(first, end)) else logits[rows]

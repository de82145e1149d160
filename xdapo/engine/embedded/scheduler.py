"""Continuous batching: each step admits what fits and gives every running request one token.

When the KV cache runs out of pages, the latest groups are preempted: they keep their tokens, wait
again, and are prefilled anew once there is room.
"""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from xdapo.engine.embedded.model_runner import ModelRunner
from xdapo.engine.job import Job
from xdapo.engine.protocol import SamplingParams
from xdapo.engine.sampling import sample, uniform
from xdapo.engine.stop_strings import Detokenize

_SAMPLE_ROWS = 256  # bounds the [rows, vocabulary] tensors that sampling makes


class EmbeddedScheduler:
    """The embedded engine's `Scheduler`. It maps jobs to a runner's rows, and samples for them."""

    def __init__(self, runner: ModelRunner, detokenize: Detokenize) -> None:
        self._runner = runner
        self._detokenize = detokenize
        self._waiting: defaultdict[int, list[Job]] = defaultdict(list)  # by group
        self._running: list[Job] = []

    @torch.inference_mode()
    def step(self, arrivals: list[Job]) -> list[Job]:
        """Decodes for the running jobs, prefills those that fit, and returns the finished ones."""
        for job in arrivals:
            self._waiting[job.request.group].append(job)
        logits = []
        if self._running:
            logits.append(self._advance())
        else:
            self._runner.drop_rows()
        admitted = self._admit()
        if admitted:
            logits.append(self._prefill(admitted, first_row=sum(map(len, logits))))
        self._record_routes(admitted)
        self._sample(torch.cat(logits) if len(logits) > 1 else logits[0])
        finished = [job for job in self._running if job.finish]
        self._running = [job for job in self._running if not job.finish]
        return finished

    def clear(self) -> None:
        self._waiting.clear()
        self._running = []
        self._runner.release()

    def use_runner(self, runner: ModelRunner) -> None:
        """Replaces the runner. Call it while there are no jobs."""
        self._runner = runner

    def _advance(self) -> Tensor:
        """Feeds each running job its last token. Returns the next logits, [rows, vocabulary]."""
        while True:
            # Jobs that shared a row and drew the same token go on sharing one.
            rows = dict.fromkeys((job.row, job.ids[-1]) for job in self._running)
            parents = [parent for parent, _ in rows]
            if self._runner.can_decode(parents):
                break
            self._preempt()
        new_rows = {row: index for index, row in enumerate(rows)}
        for job in self._running:
            job.row = new_rows[job.row, job.ids[-1]]
        return self._runner.decode(parents, [token for _, token in rows])

    def _preempt(self) -> None:
        """Sends the latest group back to wait, or one of its jobs if no other group is running."""
        group = max(job.request.group for job in self._running)
        jobs = [job for job in self._running if job.request.group == group]
        if len(jobs) == len(self._running):
            assert len(jobs) > 1, "the cache holds any one request"
            jobs = jobs[-1:]
        for job in jobs:
            job.is_preempted = True
        self._running = [job for job in self._running if not job.is_preempted]
        self._waiting[group][:0] = jobs

    def _admit(self) -> list[Job]:
        """Takes the waiting jobs that fit, lowest group first.

        Groups go whole, so that each prompt is prefilled once. One is split only if it does not fit
        even with nothing else running.
        """
        admitted: list[Job] = []
        pages = 0
        for group in sorted(self._waiting):
            jobs = self._waiting[group][: self._runner.capacity()]
            running = len(self._running) + len(admitted)
            while not self._fits(jobs, running, pages):
                if running:
                    return admitted
                jobs.pop()
            admitted += jobs
            pages += self._pages_needed(jobs)
            del self._waiting[group][: len(jobs)]
            if self._waiting[group]:  # no later group overtakes the rest of this one
                break
            del self._waiting[group]
        return admitted

    def _fits(self, jobs: list[Job], running: int, promised_pages: int) -> bool:
        count = running + len(jobs)
        if count > self._runner.capacity():
            return False
        return promised_pages + self._pages_needed(jobs) <= self._runner.page_budget(count)

    def _pages_needed(self, jobs: list[Job]) -> int:
        prompts = [job.request.prompt for job in jobs]
        return self._runner.pages_needed(prompts, [job.length for job in jobs])

    def _prefill(self, jobs: list[Job], first_row: int) -> Tensor:
        """Adds a row for each distinct sequence of these jobs, and returns the rows' logits."""
        rows: dict[bytes, int] = {}
        for job in jobs:
            job.row = first_row + rows.setdefault(job.sequence().tobytes(), len(rows))
            job.is_preempted, job.num_recomputed = False, len(job.ids)
        self._running += jobs
        return self._runner.prefill([np.frombuffer(sequence, np.int32) for sequence in rows])

    def _record_routes(self, admitted: list[Job]) -> None:
        """Gives each job that asked for them the experts of the tokens read in this step."""
        by_row, prefilled = self._runner.take_routes(), set(admitted)
        if not by_row:
            return
        for job in self._running:
            if job.request.routes_from is None:
                continue
            routes = by_row[job.row]
            if job in prefilled:  # it read every token, also those whose experts are known
                # A copy, or a preempted job would keep the whole of each prefill alive.
                routes = routes[job.request.routes_from + sum(map(len, job.routes)) :].copy()
            job.routes.append(routes)

    def _sample(self, logits: Tensor) -> None:
        """Appends a token to each running job. Jobs with the same settings are sampled together."""
        by_settings: defaultdict[tuple[SamplingParams, bool], list[Job]] = defaultdict(list)
        for job in self._running:
            sampling = job.request.sampling
            by_settings[sampling, job.position >= sampling.min_tokens].append(job)
        for (sampling, may_stop), all_jobs in by_settings.items():
            for start in range(0, len(all_jobs), _SAMPLE_ROWS):
                jobs = all_jobs[start : start + _SAMPLE_ROWS]
                draws = [uniform(job.request.seed, job.position) for job in jobs]
                job_logits = _select_rows(logits, [job.row for job in jobs])
                tokens, logprobs = sample(job_logits, draws, sampling, may_stop)
                for job, token, logprob in zip(
                    jobs, tokens.tolist(), logprobs.tolist(), strict=True
                ):
                    job.append(token, logprob, self._detokenize)


def _select_rows(logits: Tensor, rows: list[int]) -> Tensor:
    """Returns these rows of the logits, with no copy if they are consecutive."""
    first, end = rows[0], rows[0] + len(rows)
    return logits[first:end] if rows == list(range(first, end)) else logits[rows]

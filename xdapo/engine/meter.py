"""Fits what an engine's steps cost, for `xdapo simulate`."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from xdapo.engine.job import Job

_TERMS = ("decode_s", "sequence_s", "cached_token_s", "prefill_token_s")
_JOBS_A_STEP = 256  # on average, the most that it walks through while the engine waits


class Meter:
    def __init__(self) -> None:
        # Sums of products of a step's sizes and, last, its seconds.
        self.moments = np.zeros((len(_TERMS) + 1,) * 2)
        self.most_running = 0
        self.was_full = False
        self._passed = 0  # steps since the last that counted

    def add(self, jobs: Sequence[Job], seconds: float) -> None:
        """After a step, with all the jobs that the engine held in it."""
        self._passed += 1
        if self._passed * _JOBS_A_STEP < len(jobs):
            return
        self._passed = 0
        running = [job for job in jobs if job.ids and not job.is_preempted]
        if not running or any(job.request.group < 0 for job in running):  # an evaluation's
            return
        new = [job for job in running if len(job.ids) == job.recomputed + 1]
        prompts = {job.request.group: len(job.request.prompt) for job in new}
        prefilled = sum(prompts.values()) + sum(job.position - 1 for job in new)
        cached = sum(job.length for job in running)
        row = np.array([1, len(running), cached, prefilled, seconds])
        self.moments += np.outer(row, row)
        self.most_running = max(self.most_running, len(running))
        self.was_full |= len(running) < len(jobs) and not new


def fitted_costs(meters: Sequence[Meter]) -> dict[str, float | None]:
    costs = _least_squares(sum((meter.moments for meter in meters), Meter().moments))
    held = max((meter.most_running for meter in meters if meter.was_full), default=None)
    fitted = {f"cost/{name}": float(cost) for name, cost in zip(_TERMS, costs, strict=True)}
    return {**fitted, "cost/sequences": held}


def _least_squares(moments: NDArray[np.float64]) -> NDArray[np.float64]:
    """A term that comes out negative is left out."""
    terms, costs = list(range(len(_TERMS))), np.zeros(len(_TERMS))
    scales = np.sqrt(moments.diagonal()).clip(min=1e-12)
    scaled = moments / np.outer(scales, scales)
    while True:
        fit = np.linalg.lstsq(scaled[np.ix_(terms, terms)], scaled[terms, -1], 1e-9)[0]
        if fit.min() >= 0:
            costs[terms] = fit * scales[-1] / scales[terms]
            return costs
        del terms[fit.argmin()]

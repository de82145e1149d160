"""Times an engine's steps and fits a linear cost model to them, for `xdapo simulate`."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from xdapo.engine.job import Job

_TERMS = ("decode_s", "sequence_s", "cached_token_s", "prefill_token_s")
# The engine waits while the meter reads its jobs, so with more than this it skips some steps.
_JOBS_PER_STEP = 256


class StepCostRecorder:
    """Accumulates what a least-squares fit of step time to batch size and tokens needs."""

    def __init__(self) -> None:
        # The sum over steps of the outer product of [a count for each term, seconds].
        self.gram_matrix = np.zeros((len(_TERMS) + 1,) * 2)
        self.most_running = 0
        self.was_full = False  # whether a job ever had to wait for room
        self._skipped_steps = 0

    def add(self, jobs: Sequence[Job], seconds: float) -> None:
        """Records a step that has ended. `jobs` are all that the engine held, running or not."""
        self._skipped_steps += 1
        if self._skipped_steps * _JOBS_PER_STEP < len(jobs):
            return
        self._skipped_steps = 0
        running = [job for job in jobs if job.ids and not job.is_preempted]
        if not running or any(job.request.group < 0 for job in running):
            return  # a negative group belongs to an evaluation
        just_prefilled = [job for job in running if len(job.ids) == job.num_recomputed + 1]
        prompts = {job.request.group: len(job.request.prompt) for job in just_prefilled}
        prefill_tokens = sum(prompts.values()) + sum(job.position - 1 for job in just_prefilled)
        cached_tokens = sum(job.length for job in running)
        row = np.array([1, len(running), cached_tokens, prefill_tokens, seconds])
        self.gram_matrix += np.outer(row, row)
        self.most_running = max(self.most_running, len(running))
        self.was_full |= len(running) < len(jobs) and not just_prefilled


def fitted_costs(cost_recorders: Sequence[StepCostRecorder]) -> dict[str, float | None]:
    """Returns the `cost/` metrics: each term's seconds, and the sequences that fill an engine."""
    costs = _nonnegative_least_squares(
        sum(
            (cost_recorder.gram_matrix for cost_recorder in cost_recorders),
            StepCostRecorder().gram_matrix,
        )
    )
    capacity = max(
        (cost_recorder.most_running for cost_recorder in cost_recorders if cost_recorder.was_full),
        default=None,
    )
    fitted = {f"cost/{name}": float(cost) for name, cost in zip(_TERMS, costs, strict=True)}
    return {**fitted, "cost/sequences": capacity}


def _nonnegative_least_squares(gram_matrix: NDArray[np.float64]) -> NDArray[np.float64]:
    """Returns the cost of each term. One that comes out negative is dropped, and the rest refit."""
    terms, costs = list(range(len(_TERMS))), np.zeros(len(_TERMS))
    scales = np.sqrt(gram_matrix.diagonal()).clip(min=1e-12)
    scaled = gram_matrix / np.outer(scales, scales)
    while True:
        fit = np.linalg.lstsq(scaled[np.ix_(terms, terms)], scaled[terms, -1], 1e-9)[0]
        if fit.min() >= 0:
            costs[terms] = fit * scales[-1] / scales[terms]
            return costs
        del terms[fit.argmin()]

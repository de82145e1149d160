"""The fit of the simulator's costs to what an engine's meter saw."""

import numpy as np
import pytest

from xdapo.engine.job import Job
from xdapo.engine.protocol import Request, SamplingParams
from xdapo.engine.step_costs import StepCostRecorder, fitted_costs


def test_the_fit_finds_known_costs_and_gives_none_below_zero():
    sizes = np.random.default_rng(0).integers([1, 1, 0, 0], [2, 99, 10**5, 999], (50, 4))
    for costs in ([7e-3, 3e-5, 2e-8, 3e-5], [7e-3, 3e-5, -2e-9, 3e-5]):
        rows = np.column_stack([sizes, sizes @ costs])
        (cost_recorder := StepCostRecorder()).gram_matrix = rows.T @ rows
        *fit, _ = fitted_costs([cost_recorder]).values()
        assert fit == pytest.approx(np.maximum(costs, 0), rel=1e-6 if min(costs) > 0 else 0.05)
    assert set(fitted_costs([]).values()) == {0, None}


def test_the_cost_recorder_leaves_evaluations_out_and_sees_when_an_engine_is_full():
    def job(group, made):
        return Job(Request(np.zeros(5), np.zeros(0), SamplingParams(9), 0, group), ids=[1] * made)

    cost_recorder = StepCostRecorder()
    cost_recorder.add([job(-1, 2), job(0, 2)], 1)
    assert not cost_recorder.gram_matrix.any()
    cost_recorder.add([job(0, 1), job(1, 1), job(2, 0)], 1)  # it may only be prefilling in parts
    assert fitted_costs([cost_recorder])["cost/sequences"] is None
    cost_recorder.add([job(0, 2), job(2, 0)], 1)
    assert fitted_costs([cost_recorder])["cost/sequences"] == 2

"""Simulated runs, against arithmetic."""

import pytest

from xdapo import Verdict
from xdapo import config as c
from xdapo.resources.placement import place
from xdapo.simulate.costs import Costs
from xdapo.simulate.run import Simulation
from xdapo.simulate.workload import Workload, long_tailed

COSTS = Costs(decode_s=1, sequence_s=0.1, cached_token_s=0.01, prefill_token_s=0.5, train_token_s=2)


def simulate(workload, costs=COSTS, steps=6, devices=2, **fields):
    resources = c.Resources(workers_per_node=devices)
    experiment = c.Experiment(name="x", steps=1, resources=resources, **fields)
    return Simulation(experiment, place(experiment, 0), costs, workload).run(steps, warm_up=4)


def test_even_lengths_take_what_arithmetic_says():
    even = Workload(5, lambda _, __, count: [(10, Verdict(n, n == 1)) for n in range(count)])
    fields = {"sampler": c.Sampler(prompts=4, samples=2), "filter": None}
    decode = {n: 10 * (1 + 0.1 * n + 0.01 * n * 9.5) + 0.5 * 5 * n / 2 for n in (4, 8)}
    synchronous = simulate(even, schedule=c.Synchronous(), **fields)
    assert synchronous["step_s"] == pytest.approx(decode[4] + 4 * 25 * 2 / 2 + 10)
    assert synchronous["trained_tokens_per_s"] == pytest.approx(80 / synchronous["step_s"])
    with_forward = {"trainer": c.Trainer(updates=4), "loss": c.PolicyLoss(kl_coef=1), **fields}
    slower = simulate(even, schedule=c.Synchronous(), **with_forward)
    assert slower["step_s"] - synchronous["step_s"] == pytest.approx(100 * (3 / 4 + 1) / 3)
    overlapped = simulate(even, schedule=c.Disaggregated(), **fields)
    assert overlapped["step_s"] == pytest.approx(4 * 25 * 2 + 3)  # the trainer is the limit
    assert overlapped["engines_busy"] == pytest.approx(decode[8] / 203)


def test_a_long_tail_favours_the_asynchronous_schedules_and_over_sampling_wastes():
    def run(schedule):
        sampler = c.Sampler(prompts=32, samples=8, max_tokens=8192)
        return simulate(long_tailed(), Costs(), 12, 8, sampler=sampler, schedule=schedule)

    plain, spare = run(c.Synchronous()), run(c.Synchronous(oversample=1))
    overlapped = run(c.Disaggregated(oversample=2.7, max_staleness=3, trainers=2))
    assert overlapped["trained_tokens_per_s"] > 1.3 * plain["trained_tokens_per_s"]
    assert overlapped["expired"] < 0.01 < 0.3 < spare["expired"]
    assert 0.45 < overlapped["filtered"] < 0.63 and abs(overlapped["length_bias"]) < 0.03


def test_the_limit_and_the_penalty_decide_which_groups_are_kept_and_trained():
    def busy(verdict, max_tokens, **fields):
        workload = Workload(5, lambda *_: [(4, verdict), (10, verdict)])
        sampler = c.Sampler(prompts=4, samples=2, max_tokens=max_tokens)
        return simulate(workload, sampler=sampler, filter=None, **fields)["trainer_busy"] > 0

    right, wrong = Verdict(1, True), Verdict(-1, False)
    assert [busy(right, 12), busy(right, 8), busy(wrong, 8)] == [False, True, False]
    assert busy(wrong, 12, overlong=c.Overlong(buffer_tokens=4))

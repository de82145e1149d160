"""The simulator against arithmetic and a token-by-token engine, and its calibration from a run."""

import json
import math
import random
from pathlib import Path

import numpy as np
import pytest
from project import CONFIGS, lines, train

from xdapo import Verdict
from xdapo import config as c
from xdapo.cli import run_command
from xdapo.engine.job import Job
from xdapo.engine.meter import Meter, fitted_costs
from xdapo.engine.protocol import Request, Sampling
from xdapo.resources.placement import place
from xdapo.simulate.costs import Costs
from xdapo.simulate.engine import Sequence, VirtualEngine
from xdapo.simulate.run import Simulation
from xdapo.simulate.workload import Workload, long_tailed

COSTS = Costs(decode_s=1, sequence_s=0.1, cached_token_s=0.01, prefill_token_s=0.5, train_token_s=2)


def simulate(workload, costs=COSTS, steps=6, devices=2, **fields):
    resources = c.Resources(workers_per_node=devices)
    experiment = c.Experiment(name="x", steps=1, resources=resources, **fields)
    return Simulation(experiment, place(experiment, 0), costs, workload).run(steps, warm_up=4)


def token_by_token(lengths, prompt, slots):
    """One response in each group, so that none shares a prompt."""
    waiting, made, clock, ends = list(range(len(lengths))), {}, 0.0, {}
    while waiting or made:
        while waiting and len(made) < slots:
            made[waiting.pop(0)] = 0
            clock += 0.5 * prompt
        clock += 1 + 0.1 * len(made) + 0.01 * sum(prompt + count for count in made.values())
        made = {n: count + 1 for n, count in made.items()}
        ends |= {n: clock for n, count in made.items() if count == lengths[n]}
        made = {n: count for n, count in made.items() if n not in ends}
    return ends


def run_dry(engine):
    ends = {}
    while (when := engine.next_event()) < math.inf:
        ends |= {sequence.group: when for sequence in engine.run_to_event()}
    return ends


def test_jumping_between_events_is_decoding_token_by_token():
    lengths = random.Random(0).choices(range(1, 60), k=40)
    engine = VirtualEngine(COSTS, max_requests=7, prompt_tokens=5)
    engine.add([Sequence(n, 0, length) for n, length in enumerate(lengths)], now=0)
    assert run_dry(engine) == pytest.approx(token_by_token(lengths, 5, 7))


def test_a_small_cache_ends_every_response_but_later():
    ends = []
    for size in (10**6, 90):
        engine = VirtualEngine(COSTS.replace(cached_tokens=size), 7, 5)
        engine.add([Sequence(n, 0, 50) for n in range(7)], now=0)
        ends.append(run_dry(engine))
    assert len(ends[1]) == 7 and max(ends[1].values()) > 2 * max(ends[0].values())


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


def test_the_fit_finds_known_costs_and_gives_none_below_zero():
    sizes = np.random.default_rng(0).integers([1, 1, 0, 0], [2, 99, 10**5, 999], (50, 4))
    for costs in ([7e-3, 3e-5, 2e-8, 3e-5], [7e-3, 3e-5, -2e-9, 3e-5]):
        rows = np.column_stack([sizes, sizes @ costs])
        (meter := Meter()).moments = rows.T @ rows
        *fit, _ = fitted_costs([meter]).values()
        assert fit == pytest.approx(np.maximum(costs, 0), rel=1e-6 if min(costs) > 0 else 0.05)
    assert set(fitted_costs([]).values()) == {0, None}


def test_the_meter_leaves_evaluations_out_and_sees_when_an_engine_is_full():
    def job(group, made):
        return Job(Request(np.zeros(5), np.zeros(0), Sampling(9), 0, group), ids=[1] * made)

    meter = Meter()
    meter.add([job(-1, 2), job(0, 2)], 1)
    assert not meter.moments.any()
    meter.add([job(0, 1), job(1, 1), job(2, 0)], 1)  # it may only be prefilling in parts
    assert fitted_costs([meter])["cost/sequences"] is None
    meter.add([job(0, 2), job(2, 0)], 1)
    assert fitted_costs([meter])["cost/sequences"] == 2


def test_the_limit_and_the_penalty_decide_which_groups_are_kept_and_trained():
    def busy(verdict, max_tokens, **fields):
        workload = Workload(5, lambda *_: [(4, verdict), (10, verdict)])
        sampler = c.Sampler(prompts=4, samples=2, max_tokens=max_tokens)
        return simulate(workload, sampler=sampler, filter=None, **fields)["trainer_busy"] > 0

    right, wrong = Verdict(1, True), Verdict(-1, False)
    assert [busy(right, 12), busy(right, 8), busy(wrong, 8)] == [False, True, False]
    assert busy(wrong, 12, overlong=c.Overlong(buffer_tokens=4))


def test_the_command_says_that_it_simulates_and_takes_a_runs_responses_and_costs(project, capsys):
    assert train("evaluator=none", "schedule=synchronous") == 0
    like = ["simulate", "tiny.py", "--like", "runs/tiny"]
    assert run_command(like) == 0
    assert capsys.readouterr().out.startswith("Simulated, not measured")
    assert run_command([*like, "--json", "--cost", "update_s=9", "sampler.max_tokens=5"]) == 0
    report, last = json.loads(capsys.readouterr().out), lines("metrics.jsonl")[-1]
    assert report["simulated"] and report["mean_tokens"] <= 5 and report["step_s"] > 18
    assert report["costs"]["decode_s"] == last["cost/decode_s"]
    assert sum(value or 0 for key, value in last.items() if key.startswith("cost/")) > 0
    assert run_command([*like, "sampler.max_tokens=40"]) == 0
    assert "so none is longer" in capsys.readouterr().err
    stored = Path("runs/tiny/config.json")
    for size in ("full", "small"):
        stored.write_text(json.dumps(json.loads(stored.read_text()) | {"size": f"{size} size"}))
        config = str(CONFIGS / "dapo_math_async.py")
        assert run_command(["simulate", config, *like[2:], "--steps=1", "sampler.prompts=16"]) == 0
        assert f"{size} size" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--like", "nowhere"], "nowhere holds no finished step"),
        (["--cost", "decod_s=1"], "did you mean 'decode_s'"),
        (["--cost", "decode_s"], "valid number"),
        (["--steps", "0"], "at least 1"),
        (["schedule=disaggregated", "schedule.trainers=8"], "needs 8 devices to train"),
    ],
)
def test_bad_input_is_refused(arguments, cause, capsys):
    assert run_command(["simulate", str(CONFIGS / "dapo_math_async.py"), *arguments]) == 2
    assert cause in capsys.readouterr().err

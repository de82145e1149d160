"""The real sampler, buffer, producer and agent loop, driven through a scripted engine."""

import asyncio
import random
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scheduling import (
    NO_JOURNAL,
    Simulation,
    schedules,
)
from tiny import ids, make_problem

from xdapo import config as c
from xdapo.data.sampler import ProblemSampler
from xdapo.engine.protocol import SamplingParams
from xdapo.envs.agent_loop import SingleTurn
from xdapo.errors import RunError
from xdapo.orchestrator.buffer.replay import ReplayBuffer
from xdapo.orchestrator.metrics import buffer_metrics
from xdapo.orchestrator.producer import Producer
from xdapo.orchestrator.rollout_runner import RolloutRunner
from xdapo.types import Generation, Verdict

filters = st.none() | st.builds(
    c.DynamicSampling,
    max_batches=st.sampled_from([2, 6, 30]),
    on_exhausted=st.sampled_from(["stop", "train"]),
)


@settings(derandomize=True, database=None, deadline=None, max_examples=400)
@given(
    schedule=schedules,
    filter=filters,
    problems=st.integers(1, 40),
    prompts=st.integers(1, 6),
    samples=st.integers(2, 4),
    length=st.sampled_from([{"epochs": 1}, {"epochs": 2}, {"steps": 12}]),
    capacity=st.sampled_from([3, 16, 1000]),
    pass_rate=st.sampled_from([0.5, 0.5, 0.1]),
    mishaps=st.sampled_from([0, 0.05]),
    seed=st.integers(0, 10**6),
)
def test_no_deadlock_nothing_trained_twice_no_prompt_lost_no_token_too_old(length, **options):
    run = Simulation(**options, **length)
    try:
        run.run()
    except RunError as error:
        assert run.filter and "too little learning signal" in str(error)
    else:
        if run.epochs:
            assert run.sampler.drawn == run.epochs * run.problems
            assert not run.buffer.pending()
        else:
            assert len(run.batches) == run.steps
    run.check()
    for step, (batch, record) in enumerate(zip(run.batches, run.records, strict=True), start=1):
        is_last = bool(run.epochs) and step == len(run.batches)
        assert len(batch) == run.prompts or record.shortfall or is_last


class RepeatableVerdicts(Simulation):
    """The timing follows `pace`, and nothing else does."""

    pace = 0

    async def score_response(self, problem, rollout, version):
        for _ in range(random.Random(rollout.seed + self.pace).randrange(15)):
            await asyncio.sleep(0)
        luck = random.Random(rollout.seed + rollout.versions[0][0]).random()
        rollout.verdict = Verdict(0.0, luck < self.pass_rate)


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(
    schedule=st.builds(c.Synchronous, oversample=st.sampled_from([0, 0.5, 2])),
    filter=filters,
    prompts=st.integers(1, 6),
    length=st.sampled_from([{"epochs": 3}, {"steps": 8}]),
    pass_rate=st.sampled_from([0.5, 0.1]),
    seed=st.integers(0, 10**6),
)
def test_timing_never_changes_what_a_synchronous_step_takes(length, **options):
    results = []
    for pace, capacity in ((1, 1000), (2, 1000), (3, 3)):
        run = RepeatableVerdicts(**options, **length, capacity=capacity)
        run.pace = pace
        with suppress(RunError):
            run.run()
        batches = [[group.number for group in batch] for batch in run.batches]
        results.append((batches, run.buffer.rate.value, run.buffer.steps_left()))
    assert results[0] == results[1] == results[2]


def test_disaggregated_engines_replace_filtered_groups_while_the_trainer_trains():
    run = Simulation(c.Disaggregated(), c.DynamicSampling(), steps=1, length_of=lambda _: 1)
    drawn = []
    overlap = run.overlap

    async def watch(producer):
        drawn.append(run.sampler.drawn)
        await overlap(producer)
        drawn.append(run.sampler.drawn)

    run.overlap = watch
    run.run().check()
    assert run.overlapped
    assert drawn[1] > drawn[0]


def one_in_ten_is_slow(request):
    return 50 if request.prompt[0] % 10 == 0 else 3


@pytest.mark.parametrize(
    "schedule",
    [
        c.Synchronous(oversample=1),
        c.Colocated(oversample=1, max_staleness=1),
        c.Colocated(oversample=1, max_staleness=3),
        c.Colocated(oversample=1, max_staleness=1, tail_batch=2),
        c.Colocated(oversample=1, max_staleness=1, tail_batch=1000),
    ],
)
def test_slow_problems_are_trained_long_before_the_data_ends(schedule):
    run = Simulation(schedule, problems=1000, steps=30, length_of=one_in_ten_is_slow).run().check()
    assert {group.number for batch in run.batches for group in batch} >= set(range(50))


def test_the_lengths_of_trained_and_expired_samples_are_reported():
    schedule = c.Colocated(oversample=1, tail_batch=1000)
    run = Simulation(schedule, problems=100, steps=8, length_of=one_in_ten_is_slow).run()
    rows = [buffer_metrics(record, version) for version, record in enumerate(run.records)]
    assert {row["length/trained_mean"] for row in rows} == {3}
    assert max(row["length/expired_mean"] or 0 for row in rows) > 3


@pytest.mark.parametrize("partial_rollouts", [True, False])
def test_samples_span_versions_only_with_partial_rollouts(partial_rollouts):
    run = Simulation(c.Colocated(oversample=1, partial_rollouts=partial_rollouts), steps=10).run()
    resumed = sum(buffer_metrics(r, v)["rollout/resumed"] for v, r in enumerate(run.records))
    assert (resumed > 0) == partial_rollouts


@pytest.mark.parametrize("action", ["stop", "train"])
@pytest.mark.parametrize(
    ("options", "split"),
    [
        ({"pass_rate": 1}, "20 all right, 0 all wrong, 0 cut off, 0 no answer found"),
        ({"pass_rate": 0}, "0 all right, 20 all wrong, 0 cut off"),
        (
            {"pass_rate": 0, "length_of": lambda _: 99},
            "0 all wrong, 20 cut off.*sampler.max_tokens",
        ),
    ],
)
def test_a_policy_with_no_signal_gets_bounded_attempts_and_a_diagnosis(options, split, action):
    filter = c.DynamicSampling(max_batches=5, on_exhausted=action)
    run = Simulation(c.Colocated(), filter, steps=3, **({"length_of": lambda _: 5} | options))
    with pytest.raises(RunError, match=split):
        run.run()
    assert run.sampler.drawn < 30


def test_a_short_batch_is_trained_when_configured():
    filter = c.DynamicSampling(max_batches=4, on_exhausted="train")
    run = Simulation(c.Colocated(), filter, prompts=16, steps=4, pass_rate=0.06).run().check()
    assert 0 < len(run.batches[0]) < 16
    assert "all wrong" in run.records[0].shortfall


def test_data_smaller_than_a_batch_repeats_within_it():
    run = Simulation(c.Synchronous(), problems=2, prompts=6, steps=1).run()
    assert Counter(group.problem.answer for group in run.batches[0]) == {"0": 3, "1": 3}


def test_the_last_batch_of_the_data_may_be_short():
    run = Simulation(c.Colocated(), problems=10, epochs=1).run().check()
    assert [len(batch) for batch in run.batches] == [4, 4, 2]


async def test_an_engine_that_keeps_failing_ends_the_run_with_its_first_cause():
    class Failing:
        calls = 0

        async def generate(self, request):
            self.calls += 1
            return Generation(ids([]), np.empty(0, "f"), 0, None, f"fault {self.calls}")

    sampler = ProblemSampler([make_problem()], c.Sampler(), 0, None)
    buffer = ReplayBuffer(sampler, 1, c.Synchronous(), None)
    producer = Producer(
        buffer, Failing(), RolloutRunner(SingleTurn(SamplingParams(5)), None), NO_JOURNAL
    )
    with pytest.raises(RunError, match=r"failed 3 times; first with fault 1$"):
        await producer.next_batch()
    await producer.close()

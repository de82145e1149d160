"""The scheduling rules one by one, on a buffer that is driven by hand."""

import numpy as np
import pytest
from tiny import ids, make_group, make_problem, make_rollout

from xdapo import config as c
from xdapo.data.sampler import ProblemSampler
from xdapo.errors import InputError
from xdapo.orchestrator.buffer.filtering import classify
from xdapo.orchestrator.buffer.replay import ReplayBuffer
from xdapo.types import FilterResult, FinishReason, Generation, Verdict


def make_buffer(schedule, prompts=2, filter=None):
    sampler = ProblemSampler([make_problem()], c.Sampler(samples=2), 0, None)
    return ReplayBuffer(sampler, prompts, schedule, filter)


def write(buffer, group, finish=None):
    for rollout in group.rollouts:
        rollout.extend(Generation(ids([1]), np.zeros(1, "f"), buffer.version, finish))
        buffer.ledger.generated += 1


def complete(buffer, *groups, kept=True):
    for group in groups:
        write(buffer, group, FinishReason.STOP)
        for sibling, rollout in enumerate(group.rollouts):
            rollout.verdict = Verdict(0.0, kept and sibling == 0)
        buffer.add_judged(group)


def numbers(groups):
    return [group.number for group in groups]


def test_admission_plans_with_the_acceptance_rate_of_earlier_steps():
    buffer = make_buffer(c.Colocated(oversample=0.1), prompts=10, filter=c.DynamicSampling())
    first = buffer.admit()
    assert len(first) == 11
    complete(buffer, *first, kept=False)
    second = buffer.admit()
    assert len(second) == 11  # the rate is fixed during a step
    complete(buffer, *second)
    buffer.take_batch()
    buffer.finish_step()
    assert buffer.rate.value == 12 / 23
    assert len(buffer.admit()) == 20  # one is ready, and 1 + 19 * 12 / 23 is still below 11


def test_a_synchronous_schedule_admits_nothing_during_training():
    buffer = make_buffer(c.Synchronous(oversample=1), filter=c.DynamicSampling())
    groups = buffer.admit()
    complete(buffer, *groups[:2])
    buffer.take_batch()
    complete(buffer, *groups[2:], kept=False)
    assert buffer.admit() == []


def test_a_step_waits_for_a_due_group_but_not_for_a_fresh_one():
    buffer = make_buffer(c.Colocated(oversample=0.5, max_staleness=1))
    slow, *quick = buffer.admit()
    write(buffer, slow)
    complete(buffer, *quick)
    assert numbers(buffer.take_batch()) == [1, 2]
    buffer.finish_step()
    complete(buffer, *buffer.admit())
    assert buffer.take_batch() is None
    complete(buffer, slow)
    assert numbers(buffer.take_batch()) == [0, 3]


def test_due_groups_go_before_lower_numbers():
    buffer = make_buffer(c.Colocated(oversample=2, max_staleness=1), prompts=1)
    unstarted, *others = buffer.admit()
    complete(buffer, *others)
    buffer.take_batch()
    buffer.finish_step()
    complete(buffer, unstarted)
    assert numbers(buffer.take_batch()) == [2]


def test_a_due_group_that_is_left_out_is_reset_and_readmitted_first():
    buffer = make_buffer(c.Synchronous(oversample=1))
    groups = buffer.admit()
    complete(buffer, *groups[:3])
    write(buffer, groups[3])
    assert numbers(buffer.take_batch()) == [0, 1]
    buffer.finish_step()
    again = buffer.admit()
    assert numbers(again) == [2, 3, 4, 5]
    assert not any(group.tokens for group in again)
    totals = {"generated": 8, "trained": 4, "filtered": 0, "expired": 4, "failed": 0, "pending": 0}
    assert buffer.totals() == totals


def test_a_tail_step_takes_the_pool_first_does_not_oversample_and_waits():
    buffer = make_buffer(c.Colocated(oversample=1, max_staleness=0, tail_batch=2))
    groups = buffer.admit()
    for slow in groups[:2]:
        write(buffer, slow)
    complete(buffer, *groups[2:])
    assert numbers(buffer.take_batch()) == [2, 3]
    buffer.finish_step()
    tail = buffer.admit()
    assert numbers(tail) == [0, 1]
    complete(buffer, tail[1])
    assert buffer.take_batch() is None
    complete(buffer, tail[0])
    assert numbers(buffer.take_batch()) == [0, 1]


def test_a_pooled_group_waits_eight_steps_at_most():
    buffer = make_buffer(c.Colocated(oversample=1, max_staleness=0, tail_batch=99), prompts=1)
    slow, quick = buffer.admit()
    write(buffer, slow)
    admitted = [quick]
    while 0 not in numbers(admitted):
        complete(buffer, admitted[0])
        buffer.take_batch()
        buffer.finish_step()
        admitted = buffer.admit()
    assert buffer.version == 9


def test_the_ledger_notices_a_missing_token():
    buffer = make_buffer(c.Colocated())
    write(buffer, buffer.admit()[0])
    buffer.ledger.generated += 1
    with pytest.raises(AssertionError, match="3 tokens were generated"):
        buffer.totals()


def test_an_all_wrong_group_with_unequal_penalties_is_filtered():
    group = make_group([make_rollout([1], reward, correct=False) for reward in (-1.0, -1.6)])
    assert classify(group, c.DynamicSampling()) is FilterResult.ALL_WRONG
    assert classify(group, c.DynamicSampling(metric="reward")) is FilterResult.KEPT


def test_the_default_filter_goes_by_the_reward_where_there_is_nothing_else():
    def group(*rewards):
        return make_group([make_rollout([1], reward) for reward in rewards])

    assert classify(group(0.0, 1.0), c.DynamicSampling()) is FilterResult.KEPT
    assert classify(group(0.5, 0.5), c.DynamicSampling()) is FilterResult.SAME_SCORE
    with pytest.raises(InputError, match="'style', but a verdict holds only: reward"):
        classify(group(0.0, 1.0), c.DynamicSampling(metric="style"))


def test_a_cut_off_response_needs_no_reward_part():
    whole, cut_off = make_rollout([1]), make_rollout([1], -1.0, False, finish=FinishReason.LENGTH)
    whole.verdict = Verdict(1.0, parts={"style": 0.5})
    filter = c.DynamicSampling(metric="style")
    assert classify(make_group([whole, cut_off]), filter) is FilterResult.KEPT
    assert classify(make_group([cut_off, cut_off]), filter) is FilterResult.CUT_OFF

"""A user's function as a judger."""

import asyncio
import functools
import sys
import threading

import numpy as np
import pytest
import torch
from judging import scored, scored_group
from tiny import make_problem

from xdapo import Verdict
from xdapo import config as c
from xdapo.errors import InputError
from xdapo.judge.judgers import build_judger


async def exits(response, answer):
    sys.exit(3)


def throw(error):
    raise error


async def interrupts(response, answer):
    raise KeyboardInterrupt


async def cancels_itself(response, answer):
    raise asyncio.CancelledError


async def async_judge(response, answer, **columns):
    return Verdict(np.float32(0.5), np.bool_(True), {"level": columns["level"]})


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda response, answer: response == answer, Verdict(1.0, True)),
        (lambda response, answer: np.bool_(False), Verdict(-1.0, False)),
        (lambda response, answer, level: level / 4, Verdict(0.5)),
        (lambda response, answer: torch.tensor(0.5, requires_grad=True), Verdict(0.5)),
        (lambda response, answer: torch.tensor([True]), Verdict(1.0, True)),
        (lambda response, answer: np.array(0.25), Verdict(0.25)),
        (
            lambda *_: Verdict(torch.ones(()), torch.tensor(False), {"a": np.ones(1)}),
            Verdict(1.0, False, {"a": 1.0}),
        ),
        (async_judge, Verdict(0.5, True, {"level": 2.0})),
    ],
)
async def test_a_users_function_gets_the_columns_it_asks_for(function, expected):
    problem = make_problem("7", level=2, response="a column that shares a parameter's name")
    rollout = await scored(c.FunctionJudger(function=function), "7", problem=problem)
    assert rollout.verdict == expected


def test_a_function_that_needs_a_missing_column_is_refused_at_the_start():
    judger = build_judger(c.FunctionJudger(function=lambda response, answer, tests: True))
    with pytest.raises(InputError, match=r"'tests'.*level"):
        judger.accepts(make_problem(level=2))


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda *_: 1 / 0, "ZeroDivisionError"),
        (lambda *_: None, "not None"),
        (lambda *_: sys.exit(3), "SystemExit"),
        (lambda *_: torch.ones(2), "not tensor"),
        (lambda *_: throw(BaseException("odd")), "BaseException: odd"),
        (lambda *_: throw(KeyboardInterrupt()), "KeyboardInterrupt"),
        (interrupts, "KeyboardInterrupt"),
        (exits, "SystemExit"),
        (cancels_itself, "CancelledError"),
        (lambda *_: float("nan"), "not finite"),
        (lambda *_: next(iter([])), "StopIteration"),
    ],
)
async def test_a_judgers_failure_is_an_error_and_not_a_wrong_answer(function, cause):
    rollout = await scored(c.FunctionJudger(function=function), "7")
    assert rollout.verdict is None
    assert cause in rollout.error


async def test_a_function_that_misses_its_deadline_is_an_error():
    config = c.FunctionJudger(function=lambda *_: threading.Event().wait(5), timeout_s=0.05)
    rollout = await scored(config, "7")
    assert rollout.verdict is None
    assert "judger.timeout_s" in rollout.error


async def test_a_blocking_judger_leaves_the_event_loop_free():
    entered, released = threading.Event(), threading.Event()
    config = c.FunctionJudger(function=lambda *_: entered.set() or released.wait(20))
    task = asyncio.create_task(scored(config, ""))
    await asyncio.to_thread(entered.wait, 20)
    released.set()  # only a running loop gets here while the judger waits
    assert (await task).verdict.correct


async def test_a_judger_gets_what_it_names_unless_a_column_or_a_partial_has_that_name():
    seen = []

    def judge(response, answer, prompt, messages, finish, token_ids, step, **columns):
        seen.append((prompt, messages, finish, token_ids, step, columns))
        return True

    question, reply = {"role": "user", "content": "?"}, {"role": "assistant", "content": "a..."}
    await scored_group(c.FunctionJudger(function=judge, cut_off="judge"), ["a..."])
    assert seen.pop() == ([question], [question, reply], "length", [97, 46, 46, 46], 1, {})
    bound = c.FunctionJudger(function=functools.partial(judge, step="mine"))
    await scored_group(bound, ["a"], make_problem(finish="column", level=2))
    assert seen.pop()[2:] == ("column", [97], "mine", {"level": 2})


async def test_a_group_judger_is_called_once_with_the_responses_that_are_to_be_judged():
    calls = []

    async def rank(responses, answer, level, finish, step):
        calls.append((responses, answer, level, finish, step))
        return torch.tensor([-5.0, torch.nan, 2.0])

    texts = ["a", "cut...", "b", "c"]
    rollouts = await scored_group(c.GroupJudger(function=rank), texts, make_problem("7", level=2))
    assert calls == [(["a", "b", "c"], "7", 2, ["stop"] * 3, 1)]
    assert [r.verdict and r.verdict.reward for r in rollouts] == [-5, -5, None, 2]


@pytest.mark.parametrize(
    ("result", "cause"), [([1.0], "1 results for 2"), (1.0, "expected a list")]
)
async def test_a_group_judger_must_give_a_result_for_each_response(result, cause):
    rollouts = await scored_group(c.GroupJudger(function=lambda *_: result), ["a", "b"])
    assert all(cause in rollout.error for rollout in rollouts)


async def test_a_cut_off_is_marked_wrong_only_by_a_judger_that_marks():
    def annotated(response, answer) -> float:
        return 0.0

    for function, correct in ((annotated, None), (lambda *_: True, False)):
        [rollout] = await scored_group(c.FunctionJudger(function=function), ["cut..."])
        assert rollout.verdict.correct is correct


async def test_a_default_of_the_users_own_is_kept_and_a_placeholder_is_not():
    def judge(response, answer, step=0.25, token_ids=()):
        return step * len(token_ids)

    assert (await scored_group(c.FunctionJudger(function=judge), ["ab"]))[0].verdict.reward == 0.5


async def test_one_failed_call_for_a_large_group_stops_nothing():
    rollouts = await scored_group(c.GroupJudger(function=lambda *_: 1 / 0), "a" * 64)
    assert all("ZeroDivisionError" in rollout.error for rollout in rollouts)

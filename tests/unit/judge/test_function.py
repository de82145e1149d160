"""A user's function as a judger."""

import asyncio
import sys
import threading

import numpy as np
import pytest
from judging import scored
from tiny import make_problem

from xdapo import Verdict
from xdapo import config as c
from xdapo.errors import InputError
from xdapo.judge.judgers import build_judger


async def exits(response, answer):
    sys.exit(3)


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

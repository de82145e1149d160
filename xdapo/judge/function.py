"""Adapts a user's reward function, sync or async, to the `Judger` protocol."""

import math
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from xdapo import config as c
from xdapo.judge.protocol import Judger, right_or_wrong
from xdapo.types import Problem, Verdict
from xdapo.utils.user_code import ColumnBinder, UserCalls


class FunctionJudger(Judger):
    """Calls `function(response, answer, **columns)` with a deadline."""

    def __init__(self, config: c.FunctionJudger) -> None:
        self._function = config.function
        self._calls = UserCalls("judger", config.workers, config.timeout_s)
        self._binder = ColumnBinder(
            self._function, "the judger", "judge(response, answer, **columns)"
        )

    def accepts(self, problem: Problem) -> bool:
        """Returns True, or raises an InputError if the function needs a missing column."""
        self._binder.check(problem)
        return True

    async def judge(self, response: str, problem: Problem) -> Verdict:
        columns = self._binder.columns(problem)
        return _as_verdict(
            await self._calls.run(self._function, (response, problem.answer), columns)
        )


def _as_verdict(result: Any) -> Verdict:
    """Converts a function's result to a verdict of finite Python values, with no NumPy types."""
    if isinstance(result, bool | np.bool_):
        return right_or_wrong(bool(result))
    if isinstance(result, Real):
        result = Verdict(float(result))
    if not isinstance(result, Verdict):
        raise TypeError(f"a judger returns a bool, a number or a Verdict, not {result!r:.80}")
    verdict = replace(
        result,
        reward=float(result.reward),
        correct=None if result.correct is None else bool(result.correct),
        parts={str(name): float(value) for name, value in result.parts.items()},
        answer=None if result.answer is None else str(result.answer),
    )
    if not all(map(math.isfinite, (verdict.reward, *verdict.parts.values()))):
        raise ValueError(f"the judger gave a value that is not finite: {verdict}")
    return verdict

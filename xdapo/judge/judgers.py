"""The math judger, and the adapter around a user's function."""

import asyncio
import inspect
import math
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, Protocol

import numpy as np

from xdapo import config as c
from xdapo.errors import InputError
from xdapo.judge.extract import last_number, stated_answer
from xdapo.judge.plain import compare_plainly, plain_number, tidy
from xdapo.judge.symbolic import SymbolicPool
from xdapo.rollout import Problem, Verdict
from xdapo.threads import in_own_thread

_LONGEST_SYMBOLIC_ANSWER = 1000  # characters; anything longer is prose


class Judger(Protocol):
    def accepts(self, problem: Problem) -> bool:
        """Whether any response to this problem could be judged right."""

    async def judge(self, response: str, problem: Problem) -> Verdict: ...

    async def close(self) -> None: ...


def build_judger(config: c.MathJudger | c.FunctionJudger) -> Judger:
    return MathJudger(config) if isinstance(config, c.MathJudger) else FunctionJudger(config)


def right_or_wrong(correct: bool, answer: str | None = None) -> Verdict:
    return Verdict(1.0 if correct else -1.0, correct, answer=answer)


class MathJudger:
    def __init__(self, config: c.MathJudger) -> None:
        self._extract = stated_answer if config.extract == "stated" else last_number
        self._pool = SymbolicPool(config.workers, config.timeout_s)

    def accepts(self, problem: Problem) -> bool:
        gold = tidy(problem.answer)
        if self._extract is last_number:
            return plain_number(gold) is not None
        return bool(gold) and self._read(f"\\boxed{{{problem.answer}}}") == gold

    async def judge(self, response: str, problem: Problem) -> Verdict:
        answer, gold = await asyncio.to_thread(self._read, response), tidy(problem.answer)
        correct = compare_plainly(answer, gold)
        if correct is None and 0 < len(answer) <= _LONGEST_SYMBOLIC_ANSWER:
            correct = await self._pool.equivalent(answer, gold)
        return right_or_wrong(bool(correct), answer)

    def _read(self, response: str) -> str:
        return tidy(self._extract(response) or "")

    async def close(self) -> None:
        await self._pool.close()


class FunctionJudger:
    def __init__(self, config: c.FunctionJudger) -> None:
        self._config = config
        self._turns = asyncio.Semaphore(config.workers)
        self._signature = inspect.signature(config.function)
        parameters = list(self._signature.parameters.values())
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._positional = {parameter.name for parameter in parameters[:2]}

    def accepts(self, problem: Problem) -> bool:
        try:
            self._signature.bind("", problem.answer, **self._columns(problem))
        except TypeError as error:
            raise InputError(
                f"the judger cannot be called as judge(response, answer, **columns): {error}. "
                f"The data's other columns are: {', '.join(problem.columns) or 'none'}"
            ) from None
        return True

    def _columns(self, problem: Problem) -> dict[str, Any]:
        return {
            name: value
            for name, value in problem.columns.items()
            if (self._takes_all or name in self._signature.parameters)
            and name not in self._positional
        }

    async def judge(self, response: str, problem: Problem) -> Verdict:
        function, limit_s = self._config.function, self._config.timeout_s
        call = partial(function, response, problem.answer, **self._columns(problem))
        async with self._turns:
            try:
                async with asyncio.timeout(limit_s) as deadline:
                    is_async = inspect.iscoroutinefunction(function)
                    result = call() if is_async else await in_own_thread(call)
                    if inspect.isawaitable(result):
                        result = await result
            except (SystemExit, asyncio.CancelledError) as error:
                task = asyncio.current_task()
                if task and task.cancelling():
                    raise
                # The function's own: let through, it would end the task with no word.
                raise RuntimeError(f"the judger raised {error!r}") from None
            except TimeoutError:
                if not deadline.expired():
                    raise
                raise TimeoutError(f"no verdict in {limit_s:g} s (judger.timeout_s)") from None
        return _as_verdict(result)

    async def close(self) -> None:
        """Nothing to end: each call has a thread of its own."""


def _as_verdict(result: Any) -> Verdict:
    """Of plain Python values, whatever kinds of number the user's function gave."""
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

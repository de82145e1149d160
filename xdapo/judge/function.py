"""Adapts a user's reward function, sync or async, to the `Judger` protocol."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from xdapo import config as c
from xdapo.config.judging import UserJudger
from xdapo.judge.main_thread import uses_math_verify
from xdapo.judge.protocol import Judger, Response, Result
from xdapo.judge.results import as_verdict, one_for_each
from xdapo.types import Problem, Verdict
from xdapo.user_code.binding import Binder
from xdapo.user_code.calls import Limits, UserCalls
from xdapo.user_code.errors import UserCodeError, report
from xdapo.user_code.worker import Call

# What a function gets if it names it, unless the row has a column of that name.
_OF_GROUP: dict[str, Callable[[Response, Problem], Any]] = {
    "prompt": lambda _, problem: problem.messages,
    "step": lambda response, _: response.step,
}
_OF_RESPONSE: dict[str, Callable[[Response, Problem], Any]] = {
    "messages": lambda response, problem: [
        *map(dict, response.own_prompt or problem.messages),
        *response.turns(),
    ],
    "finish": lambda response, _: response.finish.value,
    "token_ids": lambda response, _: response.token_ids.tolist(),
}

log = logging.getLogger(__name__)


class UserCodeJudger(Judger):
    """The base of the judgers that call the user's functions."""

    def __init__(self, config: UserJudger, functions: Sequence[Callable[..., Any]]) -> None:
        needs_main_thread = any(map(uses_math_verify, functions))
        processes = needs_main_thread if config.processes is None else config.processes
        if needs_main_thread and not processes:
            log.warning(
                "the judger calls math-verify, which fails in a thread: set judger.processes"
            )
        limits = Limits("judger", config.workers, config.timeout_s, processes)
        self._calls = UserCalls(functions, limits)
        self._marks_correct: bool | None = None  # unknown until it has given a verdict

    def default_verdict(self, problem: Problem) -> Verdict:
        """Returns -1. It is marked wrong, unless this judger is known to give only rewards."""
        return Verdict(-1.0, None if self._marks_correct is False else False)

    async def _call(self, call: Call) -> Any:
        """Returns the call's result, or else its error."""
        try:
            return await self._calls.run(call)
        except UserCodeError as error:
            report("the judger", error)
            return error

    def _noted(self, results: list[Result]) -> list[Result]:
        """Returns the results, after noting whether they say right or wrong."""
        for result in results:
            if isinstance(result, Verdict):
                self._marks_correct = self._marks_correct or result.correct is not None
        return results

    async def close(self) -> None:
        await self._calls.close()


class FunctionJudger(UserCodeJudger):
    """Calls `function(response, answer, **columns)` for each response."""

    _FORM = "judge(response, answer, **columns)"

    def __init__(self, config: c.FunctionJudger | c.GroupJudger) -> None:
        super().__init__(config, [config.function])
        self._binder = Binder(config.function, "the judger", self._FORM)
        for name in filter(self._binder.has_own_value, (*_OF_GROUP, *_OF_RESPONSE)):
            log.info("the judger's `%s` keeps its own value; with none, it would get xdapo's", name)
        if self._binder.returns_number:
            self._marks_correct = False

    def accepts(self, problem: Problem) -> bool:
        """Returns True, or raises an InputError if the function needs a missing column."""
        self._binder.check(problem.columns, self._asked_of(problem))
        return True

    def _asked_of(self, problem: Problem) -> list[str]:
        names = (name for name in (*_OF_GROUP, *_OF_RESPONSE) if name not in problem.columns)
        return [name for name in names if self._binder.asks_for(name)]

    async def score(self, responses: Sequence[Response], problem: Problem) -> list[Result]:
        calls = []
        for response in responses:
            keywords = self._binder.select(problem.columns)
            for name in self._asked_of(problem):
                keywords[name] = (_OF_GROUP | _OF_RESPONSE)[name](response, problem)
            calls.append(Call((response.text, problem.answer), keywords, as_verdict))
        return self._noted(await asyncio.gather(*map(self._call, calls)))


class GroupJudger(FunctionJudger):
    """Calls `function(responses, answer, **columns)` once for a group."""

    _FORM = "judge(responses, answer, **columns)"

    def needs_group(self, problem: Problem) -> bool:
        return True

    async def score(self, responses: Sequence[Response], problem: Problem) -> list[Result]:
        keywords = self._binder.select(problem.columns)
        for name in self._asked_of(problem):
            if name in _OF_GROUP:
                keywords[name] = _OF_GROUP[name](responses[0], problem)
            else:
                keywords[name] = [_OF_RESPONSE[name](response, problem) for response in responses]
        texts = [response.text for response in responses]
        convert = partial(_as_results, count=len(responses))
        results = await self._call(Call((texts, problem.answer), keywords, convert))
        if isinstance(results, Exception):
            return [results] * len(responses)
        for result in results:
            if isinstance(result, UserCodeError):
                report("the judger", result)
        return self._noted(results)


def _as_results(returned: Any, count: int) -> list[Result]:
    """Converts each item apart, so that one NaN fails only its own response."""
    results: list[Result] = []
    for item in one_for_each(returned, count):
        try:
            results.append(as_verdict(item))
        except (TypeError, ValueError) as error:
            results.append(UserCodeError.of(error))
    return results

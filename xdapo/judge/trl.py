"""Runs TRL's reward functions as `GRPOTrainer` does, with a group in the place of its batch."""

import asyncio
import copy
import math
from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

from xdapo import config as c
from xdapo.judge.function import UserCodeJudger
from xdapo.judge.protocol import Response, Result, UnscoredError
from xdapo.judge.results import as_scalar, is_number, one_for_each
from xdapo.types import Problem, Verdict
from xdapo.user_code.binding import Binder
from xdapo.user_code.worker import Call

_FORM = "f(prompts=..., completions=..., completion_ids=..., **columns)"
_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
_NOT_COLUMNS = ("prompt", "completion")


class TRLJudger(UserCodeJudger):
    """Gives the weighted sum of several TRL reward functions, and keeps each as a named part."""

    def __init__(self, config: c.TRLJudger, has_environments: bool = False) -> None:
        super().__init__(config, config.functions)
        self._marks_correct = False
        self._has_environments = has_environments
        self._conversational = config.conversational
        self._weights = dict(
            zip(config.names, config.weights or [1.0] * len(config.names), strict=True)
        )
        self._binders = [
            Binder(function, f"the reward function {name}", _FORM, positional=0)
            for name, function in zip(config.names, config.functions, strict=True)
        ]

    def accepts(self, problem: Problem) -> bool:
        given = (*_GIVEN, "environments") if self._has_environments else _GIVEN
        for binder in self._binders:
            binder.check(_columns(problem, binder), given)
        return True

    def needs_group(self, problem: Problem) -> bool:
        return True

    async def score(self, responses: Sequence[Response], problem: Problem) -> list[Result]:
        count, given = len(responses), self._arguments(responses, problem)
        calls = []
        for index, binder in enumerate(self._binders):
            logged = _LoggedMetrics()
            columns = {
                name: _copies(value, count) for name, value in _columns(problem, binder).items()
            }
            keywords = binder.select(columns | given | {"log_metric": logged})
            calls.append(Call((), keywords, partial(_as_rewards, count, logged), index))
        outputs = await asyncio.gather(*map(self._call, calls))
        for output in outputs:
            if isinstance(output, Exception):
                return [output] * count
        metrics = {name: value for _, logged in outputs for name, value in logged.items()}
        by_response = zip(*(rewards for rewards, _ in outputs), strict=True)
        return [self._sum(rewards, metrics) for rewards in by_response]

    def _arguments(self, responses: Sequence[Response], problem: Problem) -> dict[str, Any]:
        """Returns what TRL gives every function, apart from the columns and `log_metric`."""
        is_chat = problem.is_chat if self._conversational is None else self._conversational
        prompts: list[Any] = [copy.deepcopy(r.own_prompt or problem.messages) for r in responses]
        completions: list[Any] = [response.plain_turns() for response in responses]
        if not is_chat:
            prompts = ["\n\n".join(message["content"] for message in chat) for chat in prompts]
            completions = [turns[-1]["content"] for turns in completions]
        first = responses[0]
        given = {
            "prompts": prompts,
            "completions": completions,
            "completion_ids": [response.token_ids.tolist() for response in responses],
            "trainer_state": SimpleNamespace(
                global_step=first.finished_steps, max_steps=first.total_steps
            ),
            "log_extra": _discard,
        }
        if self._has_environments:
            given["environments"] = _Uncopied(response.environment for response in responses)
        return given

    def _sum(self, rewards: Sequence[float | None], metrics: dict[str, float]) -> Result:
        pairs = zip(self._weights, rewards, strict=True)
        parts = {name: reward for name, reward in pairs if reward is not None}
        if not parts:
            return UnscoredError("every reward function gave None")
        total = sum(self._weights[name] * reward for name, reward in parts.items())
        return Verdict(total, parts=metrics | parts)


def _copies(value: Any, count: int) -> list[Any]:
    """Returns a copy for each completion, so that a change to one does not reach its siblings."""
    return [copy.deepcopy(value) for _ in range(count)]


def _columns(problem: Problem, binder: Binder) -> dict[str, Any]:
    """Returns the row as it was read. The gold stands in for an `answer` or `solution` it lacks."""
    golds = {name: problem.answer for name in ("answer", "solution") if binder.asks_for(name)}
    row = {**(golds if problem.answer else {}), **problem.parsed_columns, **problem.columns}
    return {name: value for name, value in row.items() if name not in _NOT_COLUMNS}


class _Uncopied(list[Any]):
    """A list whose items a function gets as they are: an environment may hold a connection."""

    def __deepcopy__(self, memo: dict[int, Any]) -> list[Any]:
        return list(self)


class _LoggedMetrics(dict[str, float]):
    """Stands in for TRL's `log_metric`, and keeps what it is told."""

    def __call__(self, name: str, value: Any) -> None:
        if math.isfinite(number := float(as_scalar(value))):
            self[str(name)] = number


def _discard(column: str, values: Any) -> None:
    """Stands in for TRL's `log_extra`, whose table of completions xdapo does not have."""


def _as_rewards(
    count: int, logged: _LoggedMetrics, returned: Any
) -> tuple[list[float | None], dict[str, float]]:
    """Returns a function's rewards, with None for its NaN as well, and the metrics it logged."""
    rewards: list[float | None] = []
    for item in one_for_each(returned, count):
        if item is not None and (not is_number(item) or math.isinf(item)):
            raise TypeError(f"a reward is a finite number or None, not {item!r:.80}")
        rewards.append(None if item is None or math.isnan(item) else float(item))
    return rewards, dict(logged)

"""Runs verl's `compute_score` as its reward managers do."""

import asyncio
import math
from collections.abc import Mapping, Sequence
from typing import Any

from xdapo import config as c
from xdapo.judge.function import UserCodeJudger
from xdapo.judge.protocol import Response, Result
from xdapo.judge.results import as_scalar, as_verdict, is_number
from xdapo.types import Problem, Verdict
from xdapo.user_code.binding import Binder
from xdapo.user_code.worker import Call

_GIVEN = ("data_source", "solution_str", "ground_truth", "extra_info")
_FORM = f"compute_score({', '.join(f'{name}=...' for name in _GIVEN)})"


class VerlJudger(UserCodeJudger):
    """Calls `compute_score` for each response."""

    def __init__(self, config: c.VerlJudger) -> None:
        super().__init__(config, [config.function])
        self._binder = Binder(config.function, "the judger", _FORM, positional=0)

    def accepts(self, problem: Problem) -> bool:
        self._binder.check({}, _GIVEN)
        return True

    async def score(self, responses: Sequence[Response], problem: Problem) -> list[Result]:
        row = {
            "data_source": problem.columns.get("data_source"),
            "ground_truth": problem.ground_truth,
            "extra_info": problem.columns.get("extra_info"),
        }
        texts = (response.plain_turns()[-1]["content"] for response in responses)
        keywords = (self._binder.select(row | {"solution_str": text}) for text in texts)
        calls = [Call((), each, _as_verdict) for each in keywords]
        return self._noted(await asyncio.gather(*map(self._call, calls)))


def _as_verdict(returned: Any) -> Verdict:
    """Converts a number, or a dict with `score` and perhaps `acc`, `pred` and other figures."""
    result = returned if isinstance(returned, Mapping) else {"score": returned}
    values = {name: as_scalar(value) for name, value in result.items()}
    score, answer = values.pop("score", None), values.pop("pred", None)
    if not is_number(score):
        raise TypeError(f"compute_score gives a number or a dict with score, not {returned!r:.80}")
    parts = {name: v for name, v in values.items() if is_number(v) and math.isfinite(v)}
    correct = bool(parts["acc"]) if parts.get("acc") in (0, 1) else None
    return as_verdict(Verdict(score, correct, parts, answer))

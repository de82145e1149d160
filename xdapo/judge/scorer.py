"""Gives a finished rollout its verdict: the judger's word, the cut-off rule and the penalty."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from xdapo.config import Overlong
from xdapo.config.judging import JudgerSection
from xdapo.errors import RunError, describe
from xdapo.judge.protocol import Judger
from xdapo.types import Finish, Problem, Rollout, Verdict

# The error rate is taken over this many calls, so that a few early errors stop nothing.
_RATE_CALLS = 200
_DECODED_AT_ONCE = 1024  # tokens; for so few, a hop to a thread costs more than it frees


def overlong_penalty(config: Overlong | None, length: int, max_tokens: int) -> float:
    if config is None or config.buffer_tokens is None:
        return 0.0
    depth = (length - (max_tokens - config.buffer_tokens)) / config.buffer_tokens
    return -config.penalty * min(max(depth, 0.0), 1.0)


class Scorer:
    def __init__(
        self,
        judger: Judger,
        config: JudgerSection,
        response_text: Callable[[Rollout], str],
        overlong: Overlong | None,
        max_tokens: int,
    ) -> None:
        self._judger = judger
        self._config = config
        self._response_text = response_text
        self._overlong = overlong
        self._max_tokens = max_tokens
        self._recent: deque[str | None] = deque(maxlen=_RATE_CALLS)

    async def __call__(self, problem: Problem, rollout: Rollout) -> None:
        """Sets the rollout's verdict or, if the judger fails on it, its error."""
        if rollout.finish is Finish.LENGTH and self._config.cut_off == "wrong":
            verdict = self._judger.forfeit(problem)
        else:
            try:
                verdict = await self._judge(problem, rollout)
            except Exception as error:
                rollout.error = describe(error)
                self._recent.append(rollout.error)
                self._check_error_rate()
                return
            self._recent.append(None)
        extras = {"progress": rollout.bonus} if rollout.bonus else {}
        if penalty := overlong_penalty(self._overlong, len(rollout.ids), self._max_tokens):
            extras["overlong"] = penalty
        if extras:
            reward, parts = verdict.reward + sum(extras.values()), {**verdict.parts, **extras}
            verdict = replace(verdict, reward=reward, parts=parts)
        rollout.verdict = verdict

    async def _judge(self, problem: Problem, rollout: Rollout) -> Verdict:
        if len(rollout.ids) <= _DECODED_AT_ONCE:
            text = self._response_text(rollout)
        else:
            text = await asyncio.to_thread(self._response_text, rollout)
        return await self._judger.judge(text, problem)

    def _check_error_rate(self) -> None:
        errors = [error for error in self._recent if error]
        if len(errors) > self._config.max_error_rate * _RATE_CALLS:
            raise RunError(
                f"the judger failed on {len(errors)} of the last {len(self._recent)} responses, "
                f"above judger.max_error_rate; first with {errors[0]}"
            )

"""Gives a finished rollout its verdict: the judger's reward, plus bonus and length penalty."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from xdapo.config import Overlong
from xdapo.config.judging import JudgerSection
from xdapo.errors import RunError, format_error
from xdapo.judge.protocol import Judger
from xdapo.types import FinishReason, Problem, Rollout, Verdict

# The error rate is taken over this many calls, so that a few early errors stop nothing.
_ERROR_RATE_CALLS = 200
_MAX_INLINE_TOKENS = 1024  # so few are decoded faster than a thread can take them over


def overlong_penalty(config: Overlong | None, length: int, max_tokens: int) -> float:
    """Returns DAPO's soft overlong penalty, which is zero or negative.

    It grows linearly over the last `buffer_tokens` tokens before the limit.
    """
    if config is None or config.buffer_tokens is None:
        return 0.0
    depth = (length - (max_tokens - config.buffer_tokens)) / config.buffer_tokens
    return -config.penalty * min(max(depth, 0.0), 1.0)


class Scorer:
    """Judges finished rollouts, and stops the run if the judger fails on too many."""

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
        self._last_calls: deque[str | None] = deque(maxlen=_ERROR_RATE_CALLS)  # each one's error

    async def __call__(self, problem: Problem, rollout: Rollout) -> None:
        """Sets the rollout's verdict or, if the judger fails on it, its error."""
        if rollout.finish is FinishReason.LENGTH and self._config.cut_off == "wrong":
            verdict = self._judger.default_verdict(problem)
        else:
            try:
                verdict = await self._judge(problem, rollout)
            except Exception as error:
                rollout.error = format_error(error)
                self._last_calls.append(rollout.error)
                self._check_error_rate()
                return
            self._last_calls.append(None)
        extras = {"progress": rollout.progress_bonus} if rollout.progress_bonus else {}
        if penalty := overlong_penalty(self._overlong, len(rollout.ids), self._max_tokens):
            extras["overlong"] = penalty
        if extras:
            reward = verdict.reward + sum(extras.values())
            verdict = replace(verdict, reward=reward, parts={**verdict.parts, **extras})
        rollout.verdict = verdict

    async def _judge(self, problem: Problem, rollout: Rollout) -> Verdict:
        if len(rollout.ids) <= _MAX_INLINE_TOKENS:
            text = self._response_text(rollout)
        else:
            text = await asyncio.to_thread(self._response_text, rollout)
        return await self._judger.judge(text, problem)

    def _check_error_rate(self) -> None:
        errors = [error for error in self._last_calls if error]
        if len(errors) > self._config.max_error_rate * _ERROR_RATE_CALLS:
            raise RunError(
                f"the judger failed on {len(errors)} of the last {len(self._last_calls)} "
                f"responses, above judger.max_error_rate; first with {errors[0]}"
            )

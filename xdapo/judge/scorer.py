"""Gives finished rollouts their verdicts: the judger's reward, plus the episode's own.

A progress bonus and a length penalty are added to that.
"""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

from xdapo.config import Overlong
from xdapo.config.judging import JudgerSection
from xdapo.errors import RunError, format_error
from xdapo.judge.protocol import Judger, Response, Result, UnscoredError, at_most
from xdapo.types import FinishReason, Group, Messages, Problem, Rollout, TokenSequence, Verdict
from xdapo.user_code.error_rate import ErrorRate
from xdapo.user_code.errors import UserCodeError

_MAX_UNSCORED_CALLS = 50  # in a row
_MAX_INLINE_TOKENS = 1024  # so few are decoded faster than a thread can take them over

log = logging.getLogger(__name__)


class Decoder(Protocol):
    """Turns a rollout's tokens into the text that judgers read."""

    def last_turn(self, rollout: Rollout) -> str: ...

    def turns(self, sequence: TokenSequence, special_tokens: bool) -> Messages: ...


def overlong_penalty(config: Overlong | None, length: int, max_tokens: int) -> float:
    """Returns DAPO's soft overlong penalty, which is zero or negative.

    It grows linearly over the last `buffer_tokens` tokens before the limit.
    """
    if config is None or config.buffer_tokens is None:
        return 0.0
    depth = (length - (max_tokens - config.buffer_tokens)) / config.buffer_tokens
    return -config.penalty * min(max(depth, 0.0), 1.0)


def _started_turn(problem: Problem, rollout: Rollout) -> str:
    """Returns the part of the judged turn that stood in the prompt, such as `Answer:`."""
    return "" if rollout.final.observations else rollout.final.as_posed(problem).started_turn


class Scorer:
    """Judges finished rollouts, and stops the run if the judger fails on too many."""

    def __init__(
        self,
        judger: Judger | None,  # None: an episode gives the whole reward, or there is none
        config: JudgerSection,
        decoder: Decoder,
        *,
        overlong: Overlong | None = None,
        max_tokens: int = 0,
        total_steps: int | None = None,
        is_training: bool = True,
    ) -> None:
        self._judger = judger
        self._config = config
        self._decoder = decoder
        self._overlong = overlong
        self._max_tokens = max_tokens
        self._total_steps = total_steps
        self._is_training = is_training
        self._error_rate = ErrorRate("the judger", "judger.max_error_rate", config.max_error_rate)
        self._unscored_in_a_row = 0
        self._scale_check = _ScaleCheck()

    async def score_response(self, problem: Problem, rollout: Rollout, version: int) -> None:
        """Sets a rollout's verdict or error, unless the judger must wait for its siblings."""
        if not self._judger or not self._judger.needs_group(problem):
            await self._score(problem, [rollout], version)

    async def score_group(self, group: Group, version: int) -> None:
        """Completes the verdicts of a group whose rollouts have all finished.

        No default reward is left above a judged one, whatever the judger's scale.
        """
        if not all(rollout.is_judged for rollout in group.rollouts):
            finished = [rollout for rollout in group.rollouts if rollout.error is None]
            await self._score(group.problem, finished, version)
        for rollout in group.rollouts:
            rollout.environment = None
        verdicts = dict(group.verdicts())
        unread = [rollout for rollout in verdicts if self._was_unread(group.problem, rollout)]
        judged = [verdict for rollout, verdict in verdicts.items() if rollout not in unread]
        for rollout in unread:
            rollout.verdict = at_most(verdicts[rollout], judged)
        if self._config.cut_off == "wrong" and verdicts:
            self._scale_check.add([_unshaped(v) for v in judged or verdicts.values()], bool(judged))

    def _is_cut_off(self, rollout: Rollout) -> bool:
        is_cut_off = rollout.finish is FinishReason.LENGTH and self._config.cut_off == "wrong"
        return is_cut_off or rollout.has_default_reward

    def _was_unread(self, problem: Problem, rollout: Rollout) -> bool:
        """Returns whether the rollout has the default reward: it is cut off, or has no marker."""
        if self._is_cut_off(rollout):
            return True
        if self._config.after is None or (rollout.verdict and rollout.verdict.answer != ""):
            return False
        text = _started_turn(problem, rollout) + self._decoder.last_turn(rollout)
        return self._config.after not in text

    async def _score(self, problem: Problem, rollouts: Sequence[Rollout], version: int) -> None:
        """Judges the rollouts in one call, and sets all of their results at once."""
        if not self._judger:
            for rollout in rollouts:
                rollout.verdict = self._shaped(rollout.outcome or Verdict(0.0), rollout)
            return
        read = [rollout for rollout in rollouts if not self._is_cut_off(rollout)]
        responses = [await self._response(problem, rollout, version) for rollout in read]
        judged = []
        if read:
            problem = read[0].final.as_posed(problem)
            judged = await self._judger.score(responses, problem)
        results = dict(zip(read, judged, strict=True))
        for rollout in rollouts:
            result = results.get(rollout) or self._judger.default_verdict(problem)
            if isinstance(result, Verdict):
                total = _with_outcome(result, rollout.outcome)
                rollout.verdict, rollout.error = self._shaped(total, rollout), None
            else:
                rollout.verdict, rollout.error = None, error_text(result)
        if judged:
            self._check_error_rate(judged)

    async def _response(self, problem: Problem, rollout: Rollout, version: int) -> Response:
        if len(rollout.final.ids) <= _MAX_INLINE_TOKENS:
            text = self._decoder.last_turn(rollout)
        else:
            text = await asyncio.to_thread(self._decoder.last_turn, rollout)
        assert rollout.finish
        return Response(
            _started_turn(problem, rollout) + text,
            rollout.finish,
            rollout.final.ids,
            step=version + 1 if self._is_training else version,
            finished_steps=version,
            total_steps=self._total_steps,
            decode_turns=partial(self._decoder.turns, rollout.final),
            environment=rollout.environment,
            own_prompt=rollout.final.prompt(problem).messages,
        )

    def _shaped(self, verdict: Verdict, rollout: Rollout) -> Verdict:
        """Adds the progress bonus and the overlong penalty, as parts of the reward."""
        extras = {"progress": rollout.progress_bonus} if rollout.progress_bonus else {}
        if penalty := overlong_penalty(self._overlong, rollout.length, self._max_tokens):
            extras["overlong"] = penalty
        if not extras:
            return verdict
        reward = verdict.reward + sum(extras.values())
        return replace(verdict, reward=reward, parts={**verdict.parts, **extras})

    def _check_error_rate(self, results: list[Result]) -> None:
        """Counts one call. A call for a group has failed by the fraction of it that has."""
        scored = [result for result in results if not isinstance(result, UnscoredError)]
        if not scored:  # TRL's functions give None on purpose
            self._unscored_in_a_row += 1
            if self._unscored_in_a_row >= _MAX_UNSCORED_CALLS:
                raise RunError(f"every reward function gave None in {_MAX_UNSCORED_CALLS} calls")
            return
        self._unscored_in_a_row = 0
        errors = [None if isinstance(result, Verdict) else error_text(result) for result in scored]
        self._error_rate.add(errors, "responses" if len(scored) == 1 else "groups")


def _with_outcome(verdict: Verdict, outcome: Verdict | None) -> Verdict:
    """Adds an episode's own reward to the judger's. If it says right or wrong, that counts."""
    if outcome is None:
        return verdict
    return Verdict(
        reward=verdict.reward + outcome.reward,
        correct=verdict.correct if outcome.correct is None else outcome.correct,
        parts={**verdict.parts, **outcome.parts},
        answer=verdict.answer if outcome.answer is None else outcome.answer,
    )


def error_text(error: Exception) -> str:
    """Returns a judger's error as one line, with the user's file and line if those are known."""
    return str(error) if isinstance(error, UserCodeError) else format_error(error)


def _unshaped(verdict: Verdict) -> float:
    return verdict.reward - sum(verdict.parts.get(name, 0.0) for name in ("progress", "overlong"))


class _ScaleCheck:
    """Warns once if groups with no judged response, which keep their default, outrank others."""

    def __init__(self) -> None:
        self._lowest_judged = float("inf")
        self._lowest_default = float("inf")
        self._has_warned = False

    def add(self, rewards: list[float], are_judged: bool) -> None:
        if are_judged:
            self._lowest_judged = min(self._lowest_judged, *rewards)
        else:
            self._lowest_default = min(self._lowest_default, *rewards)
        is_flattered = self._lowest_judged + 1e-6 < self._lowest_default < float("inf")
        if is_flattered and not self._has_warned:
            self._has_warned = True
            log.warning(
                "where all of a group is cut off, its responses get %g, but the judger gives as "
                "little as %g. That flatters the mean reward, in evaluations too: set "
                "judger.cut_off=judge",
                self._lowest_default,
                self._lowest_judged,
            )

"""The agent loop that alternates the model's turns with an environment's observations.

Each turn is journalled before the environment sees it, and each observation with its reward. So a
resume can rebuild an environment by giving a new instance the same seed and the same turns.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from xdapo.envs.agent_loop import RolloutJob, SingleTurn
from xdapo.envs.decoding import ResponseDecoder
from xdapo.envs.episodes import EpisodeLimits
from xdapo.envs.protocol import Environment, Turn
from xdapo.envs.rendering import TurnRenderer
from xdapo.envs.tool_formats import ToolFormat
from xdapo.errors import InputError
from xdapo.types import FinishReason, Ids, Problem, Prompt, Step, Verdict
from xdapo.user_code.errors import UserCodeError
from xdapo.utils.tasks import run_to_completion

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EpisodeRules:
    """Says how the episodes of one kind of environment are played."""

    open: Callable[[Problem], Environment]
    max_turns: int
    max_prompt_tokens: int = 0
    has_state: bool = False  # it gives rewards, and must be rebuilt on a resume
    can_replay: bool = True
    has_judger: bool = True
    judger_reads_instance: bool = False


class MultiTurn:
    """Plays each rollout as an episode of an environment."""

    def __init__(
        self,
        turn: SingleTurn,
        rules: EpisodeRules,
        renderer: TurnRenderer,
        tool_format: ToolFormat,
        decoder: ResponseDecoder,
        limits: EpisodeLimits | None = None,
    ) -> None:
        self._turn = turn
        self._rules = rules
        self._renderer = renderer
        self._format = tool_format
        self._decoder = decoder
        self._limits = limits
        self._has_warned = False

    async def run(self, job: RolloutJob) -> None:
        if job.rollout.outcome and not self._rules.judger_reads_instance:
            return  # it ended before a stop, and only its verdict is missing
        if self._limits:
            await self._limits.run(job, self._play)
        else:
            await self._play(job)

    async def _play(self, job: RolloutJob) -> None:
        if len(job.rollout.ids) and not self._rules.can_replay:
            self._restart(job)
        while not await self._play_in_new_instance(job):
            if not self._has_warned:
                self._has_warned = True
                log.warning(
                    "an environment gave other observations or rewards for the same seed and "
                    "actions, so such episodes start again; agent.replay=false skips the attempt"
                )
            self._restart(job)

    def _restart(self, job: RolloutJob) -> None:
        job.rollout.restart()
        job.on_progress()

    async def _play_in_new_instance(self, job: RolloutJob) -> bool:
        """Plays the episode to its end, unless a new instance departs from what is recorded."""
        rollout, environment = job.rollout, self._rules.open(job.group.problem)
        marks: list[bool | None] = []
        try:
            if self._rules.has_state and not await self._reset_and_replay(job, environment, marks):
                return False
            while not await self._play_turn(job, environment, marks):
                pass
            if self._rules.judger_reads_instance:
                rollout.environment = environment.instance
            return True
        finally:
            await run_to_completion(environment.close())

    async def _reset_and_replay(
        self, job: RolloutJob, environment: Environment, marks: list[bool | None]
    ) -> bool:
        """Brings an instance to where the rollout is. It returns False if that cannot be done."""
        rollout, prompt = job.rollout, await self._reset(job, environment)
        if rollout.own_prompt is None:
            rollout.own_prompt = prompt
            job.on_progress()
        elif not np.array_equal(rollout.own_prompt.ids, prompt.ids):
            return False
        recorded = zip(rollout.turns(), rollout.observations, rollout.step_rewards, strict=False)
        for ids, observation, reward in recorded:
            try:
                step = await environment.step(self._as_turn(job, ids))
            except UserCodeError:
                return False
            if step.done or (step.observation, step.reward) != (observation.messages, reward):
                return False
            marks.append(step.correct)
        return True

    async def _reset(self, job: RolloutJob, environment: Environment) -> Prompt:
        opening = await environment.reset(job.group.episode_seed)
        assert opening
        most = self._rules.max_prompt_tokens
        try:
            ids = self._renderer.prompt_ids(*self._format.prompt(*opening), most)
        except InputError as error:  # the chat template does not take these messages
            raise UserCodeError(str(error)) from None
        if ids is None or not len(ids):
            raise UserCodeError(f"its prompt is empty or above data.max_prompt_tokens ({most})")
        return Prompt(opening.messages, ids)

    async def _play_turn(
        self, job: RolloutJob, environment: Environment, marks: list[bool | None]
    ) -> bool:
        """Generates a turn for the environment to answer. Returns whether the episode is over."""
        rollout, max_tokens = job.rollout, self._turn.sampling.max_tokens
        await self._turn.run(job)
        job.on_progress()
        is_cut_off = rollout.finish is FinishReason.LENGTH and len(rollout.ids) >= max_tokens
        is_last = is_cut_off or rollout.num_turns >= self._rules.max_turns
        turn = self._as_turn(job, rollout.last_turn())
        step = await environment.step(replace(turn, is_last=is_last, is_cut_off=is_cut_off))
        marks.append(step.correct)
        # An episode that ended before a stop takes its last step a second time.
        rewards = rollout.step_rewards[: len(rollout.observations)]
        ends_by_itself = step.done or is_last
        if not ends_by_itself and self._observe(job, step):
            if self._rules.has_state:
                rollout.step_rewards, rollout.outcome = (*rewards, step.reward), None
            job.on_progress()
            return False
        final_reward = await environment.final_reward()
        if not ends_by_itself:
            rollout.finish = FinishReason.LENGTH
        if self._rules.has_state:
            rollout.step_rewards = (*rewards, step.reward + final_reward)
            rollout.outcome = self._outcome(rollout.step_rewards, marks)
        job.on_progress()
        return True

    def _observe(self, job: RolloutJob, step: Step) -> bool:
        """Appends an observation, if that leaves room for another turn."""
        rollout, messages = job.rollout, step.observation
        assert isinstance(messages, list)
        room = self._turn.sampling.max_tokens - len(rollout.ids) - 1
        try:
            ids = self._renderer.observation_ids(messages, int(rollout.ids[-1]), room)
        except InputError as error:  # such as a role that the template does not allow there
            if not self._limits:
                raise
            raise UserCodeError(str(error)) from None
        if ids is not None:
            rollout.add_observation(messages, ids)
        return ids is not None

    def _as_turn(self, job: RolloutJob, ids: Ids) -> Turn:
        rollout, decoder = job.rollout, self._decoder
        return Turn(
            decoder.turn(ids),
            stop_token=decoder.decode(ids[-1:]) if decoder.ends_in_stop(ids) else "",
            conversation=lambda: [
                *rollout.prompt(job.group.problem).messages,
                *decoder.turns(rollout),
            ],
        )

    def _outcome(self, rewards: tuple[float, ...], marks: list[bool | None]) -> Verdict:
        total = sum(rewards)
        correct = next((mark for mark in reversed(marks) if mark is not None), None)
        return Verdict(total, correct, {"environment": total} if self._rules.has_judger else {})

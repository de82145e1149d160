"""The agent loop of `c.Agent`: it runs the user's function, which asks for turns over HTTP."""

from dataclasses import replace
from functools import partial
from typing import Any

from xdapo import config as c
from xdapo.envs.agent_loop import RolloutJob
from xdapo.envs.arguments import row_arguments
from xdapo.envs.chat.session import Session, SessionRules
from xdapo.envs.episodes import EpisodeLimits
from xdapo.judge.results import as_verdict
from xdapo.types import FinishReason, Problem, Verdict
from xdapo.user_code.binding import Binder
from xdapo.user_code.calls import Limits, UserCalls
from xdapo.user_code.errors import CallTimeoutError, UserCodeError
from xdapo.user_code.worker import Call


class AgentFunction:
    """The user's function and the endpoint that it talks to, which all episodes share."""

    def __init__(self, config: c.Agent) -> None:
        from xdapo.envs.chat.endpoint import ChatEndpoint  # other runs need no web server

        self.function = config.function
        self.binder = Binder(config.function, "agent.function", "f(base_url, api_key, **columns)")
        # Training and evaluation each have their episodes, and one that has ended may still run.
        self.calls = UserCalls([], Limits("agent", 4 * config.max_open, config.timeout_s, None))
        self.endpoint = ChatEndpoint()

    def check(self, problems: list[Problem]) -> None:
        for problem in problems:
            row_arguments(self.binder, problem, seed=0)


class ApiAgent:
    """Plays each rollout as one call of the user's function."""

    def __init__(
        self, agent: AgentFunction, rules: SessionRules, limits: EpisodeLimits, has_judger: bool
    ) -> None:
        self._agent = agent
        self._rules = rules
        self._limits = limits
        self._has_judger = has_judger

    async def run(self, job: RolloutJob) -> None:
        if not job.rollout.outcome:  # or it ended before a stop, and only its verdict is missing
            await self._limits.run(job, self._play)

    async def _play(self, job: RolloutJob) -> None:
        rollout, base_url = job.rollout, await self._agent.endpoint.base_url()
        session = Session(job, self._rules)
        try:
            result = await self._call_function(job, session, base_url)
            await session.finish()
        finally:
            await session.abandon()
        is_cut_off = session.is_cut_off
        if isinstance(result, UserCodeError):
            if isinstance(result, CallTimeoutError) or not rollout.requests:
                raise result
            if not (session.limit_reached or is_cut_off):
                raise result
            # Leaving such episodes out would hide from the model that it runs into limits.
            is_cut_off = is_cut_off or session.limit_reached is FinishReason.LENGTH
            rollout.has_default_reward = True
            result = Verdict(0.0 if self._has_judger else -1.0)
        if not rollout.requests:
            raise UserCodeError("it returned without a request to the model at base_url")
        if self._has_judger:
            result = replace(result, parts={**result.parts, "agent": result.reward})
        rollout.outcome = result
        rollout.finish = FinishReason.LENGTH if is_cut_off else FinishReason.STOP
        job.on_progress()

    async def _call_function(
        self, job: RolloutJob, session: Session, base_url: str
    ) -> Verdict | UserCodeError:
        agent = self._agent
        columns = row_arguments(agent.binder, job.group.problem, job.group.episode_seed)
        with agent.endpoint.serving(session) as key:
            call = Call((base_url, key), columns, partial(_as_verdict, has_judger=self._has_judger))
            try:
                verdict: Verdict = await agent.calls.run_here(
                    agent.function, call, clock=session.clock
                )
            except UserCodeError as error:
                return error
        return verdict


def _as_verdict(result: Any, has_judger: bool) -> Verdict:
    if result is None and has_judger:
        return Verdict(0.0)
    if result is None:
        raise TypeError("the agent returned None, and with judger=None it must give the reward")
    return as_verdict(result)

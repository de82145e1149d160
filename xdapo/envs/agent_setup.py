"""Builds the agent loop that a config's `agent` asks for, with the renderer of its prompts."""

from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING

from xdapo import config as c
from xdapo.config.judging import JudgerSection
from xdapo.data.prompts import Renderer
from xdapo.envs.agent_loop import AgentLoop, SingleTurn
from xdapo.envs.chat.agent import AgentFunction, ApiAgent
from xdapo.envs.chat.session import SessionRules
from xdapo.envs.decoding import ResponseDecoder
from xdapo.envs.dialogue import DialogueEnvironment, ReplyFunction
from xdapo.envs.episodes import EpisodeLimits
from xdapo.envs.multi_turn import EpisodeRules, MultiTurn
from xdapo.envs.rendering import TurnRenderer
from xdapo.envs.tool_formats import (
    HermesFormat,
    NativeFormat,
    ToolFormat,
    best_format,
    with_instructions,
)
from xdapo.envs.tools import ToolEnvironment, describe_tools
from xdapo.envs.user_classes import EnvironmentFactory, UserEnvironment
from xdapo.types import Problem
from xdapo.user_code.error_rate import ErrorRate

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def build_renderer(
    experiment: c.Experiment,
    tokenizer: "PreTrainedTokenizerBase",
    now: datetime | None = None,
    is_legacy: bool = False,
) -> Renderer:
    """Returns the renderer of the problems' prompts, which show the tools of `c.Tools`."""
    make = partial(Renderer, experiment.data, tokenizer, now=now, is_legacy=is_legacy)
    if not isinstance(config := experiment.agent, c.Tools):
        return make()
    is_native = config.format == "native"
    tools = list(describe_tools(config.functions, is_native).values())
    return make(tools=tools) if is_native else make(partial(with_instructions, tools=tools))


class AgentSetup:
    """Holds the user's tools, environment or agent, which training and evaluation share."""

    def __init__(
        self, experiment: c.Experiment, renderer: Renderer, decoder: ResponseDecoder
    ) -> None:
        self._experiment = experiment
        self._decoder = decoder
        self._turns = TurnRenderer(renderer, decoder.stop_ids)
        self._format: ToolFormat = HermesFormat(self._turns)
        self._limits: dict[bool, EpisodeLimits] = {}  # by whether they are training's
        self._code: ToolEnvironment | ReplyFunction | EnvironmentFactory | AgentFunction | None = (
            None
        )
        match config := experiment.agent:
            case c.Tools():
                if config.format == "native":
                    self._format = NativeFormat(renderer)
                self._turns.check(with_tool_role=config.format == "native")
                self._code = ToolEnvironment(config, self._format)
            case c.Dialogue():
                self._turns.check()
                self._code = ReplyFunction(config)
            case c.Environment():
                self._turns.check()
                self._format = best_format(renderer, self._turns)
                self._code = EnvironmentFactory(config, self._format)
            case c.Agent():
                self._turns.check()
                self._format = best_format(renderer, self._turns)
                self._code = AgentFunction(config)

    def check(self, problems: list[Problem]) -> None:
        """Raises an InputError if the user's code needs a column that a row lacks."""
        if isinstance(self._code, ReplyFunction):
            for problem in problems:
                self._code.binder.check(problem.columns)
        elif isinstance(self._code, EnvironmentFactory | AgentFunction):
            self._code.check(problems)

    def build_loop(self, turn: SingleTurn, is_training: bool) -> AgentLoop:
        experiment, code = self._experiment, self._code
        if not (config := experiment.agent) or not code:
            return turn
        limits = self._episode_limits(is_training)
        if isinstance(code, AgentFunction):
            assert limits
            session_rules = SessionRules(
                turn,
                self._turns,
                self._format,
                self._decoder,
                max_turns=config.max_turns,
                max_length=experiment.data.max_prompt_tokens + turn.sampling.max_tokens,
            )
            return ApiAgent(code, session_rules, limits, has_judger=experiment.judger is not None)
        if isinstance(code, ToolEnvironment):
            rules = EpisodeRules(lambda problem: code, config.max_turns)
        elif isinstance(code, ReplyFunction):
            rules = EpisodeRules(partial(DialogueEnvironment, code), config.max_turns)
        else:
            assert isinstance(config, c.Environment)
            rules = EpisodeRules(
                partial(UserEnvironment, code),
                config.max_turns,
                experiment.data.max_prompt_tokens,
                has_state=True,
                can_replay=config.replay,
                has_judger=experiment.judger is not None,
                judger_reads_instance=_has_trl_judger(experiment.judging),
            )
        return MultiTurn(turn, rules, self._turns, self._format, self._decoder, limits)

    def _episode_limits(self, is_training: bool) -> EpisodeLimits | None:
        config = self._experiment.agent
        if not isinstance(config, c.Environment | c.Agent):
            return None
        if is_training not in self._limits:
            what = f"the {config.kind}"
            rate = ErrorRate(what, "agent.max_error_rate", self._experiment.episode_error_rate)
            self._limits[is_training] = EpisodeLimits(what, config.max_open, rate)
        return self._limits[is_training]

    async def close(self) -> None:
        """Waits for every environment to be closed, and ends the endpoint and worker processes."""
        for limits in self._limits.values():
            await limits.wait_closed()
        if isinstance(self._code, AgentFunction):
            await self._code.endpoint.close()
        if self._code:
            await self._code.calls.close()


def _has_trl_judger(config: JudgerSection) -> bool:
    inner = getattr(config, "judgers", {}).values()
    return isinstance(config, c.TRLJudger) or any(map(_has_trl_judger, inner))

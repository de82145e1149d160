"""The agent loop of several turns. All its state is in the rollout, so it can stop anywhere."""

from collections.abc import Awaitable, Callable

from xdapo.data.prompts import Renderer
from xdapo.engine.protocol import TokenGenerator
from xdapo.envs.agent_loop import SingleTurn
from xdapo.envs.decoding import ResponseDecoder
from xdapo.types import FinishReason, Group, Messages, Problem, Rollout

# Given the conversation so far, it returns the next observation, or None to end the rollout.
Environment = Callable[[Messages, Problem], Awaitable[str | None]]


class MultiTurn:
    """Generates a turn, and appends the environment's observation if there is one."""

    def __init__(
        self,
        turn: SingleTurn,
        environment: Environment,
        max_turns: int,
        renderer: Renderer,
        decoder: ResponseDecoder,
    ) -> None:
        self._turn = turn
        self._environment = environment
        self._max_turns = max_turns
        self._renderer = renderer
        self._decoder = decoder

    async def __call__(self, engine: TokenGenerator, group: Group, rollout: Rollout) -> bool:
        await self._turn(engine, group, rollout)
        if (
            rollout.finish is FinishReason.LENGTH
            or len(rollout.observations) + 1 >= self._max_turns
        ):
            return False
        messages = [*group.problem.messages, *self._decoder.turns(rollout)]
        text = await self._environment(messages, group.problem)
        if text is None:
            return False
        ids = self._renderer.observation_ids(text, int(rollout.ids[-1]))
        if len(rollout.ids) + len(ids) >= self._turn.sampling.max_tokens:
            rollout.finish = FinishReason.LENGTH
            return False
        rollout.add_observation(text, ids)
        return True

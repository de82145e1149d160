"""The agent loop of several turns. All its state is in the rollout, so it can stop anywhere."""

from collections.abc import Awaitable, Callable

from xdapo.data.prompts import Renderer
from xdapo.engine.protocol import Generator
from xdapo.envs.agent_loop import SingleTurn
from xdapo.types import Finish, Group, Ids, Messages, Problem, Rollout

Environment = Callable[[Messages, Problem], Awaitable[str | None]]  # None ends the rollout


class MultiTurn:
    def __init__(
        self,
        turn: SingleTurn,
        reply: Environment,
        max_turns: int,
        renderer: Renderer,
        text_of: Callable[[Ids], str],
    ) -> None:
        self._turn = turn
        self._reply = reply
        self._max_turns = max_turns
        self._renderer = renderer
        self._text_of = text_of

    async def __call__(self, engine: Generator, group: Group, rollout: Rollout) -> bool:
        await self._turn(engine, group, rollout)
        if rollout.finish is Finish.LENGTH or len(rollout.observations) + 1 >= self._max_turns:
            return False
        text = await self._reply(self._messages(group.problem, rollout), group.problem)
        if text is None:
            return False
        ids = self._renderer.between_turns(text, int(rollout.ids[-1]))
        if len(rollout.ids) + len(ids) >= self._turn.sampling.max_tokens:
            rollout.finish = Finish.LENGTH
            return False
        rollout.add_observation(text, ids)
        return True

    def _messages(self, problem: Problem, rollout: Rollout) -> Messages:
        messages = [dict(message) for message in problem.messages]
        for turn, reply in zip(rollout.turns(), (*rollout.observations, None), strict=True):
            messages.append({"role": "assistant", "content": self._text_of(turn)})
            if reply:
                messages.append({"role": "user", "content": reply.text})
        return messages

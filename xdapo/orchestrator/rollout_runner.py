"""Takes one rollout from its prompt to its verdict, in training and in evaluation alike."""

from collections.abc import Awaitable, Callable

from xdapo.engine.protocol import TokenGenerator
from xdapo.envs.agent_loop import AgentLoop
from xdapo.types import Group, Problem, Rollout

Score = Callable[[Problem, Rollout], Awaitable[None]]  # sets the rollout's verdict or error


class RolloutRunner:
    """Runs an agent loop until the response ends, and then has the response scored."""

    def __init__(self, agent: AgentLoop, score: Score) -> None:
        self.num_finished = 0  # how many responses it has seen to their verdict
        self._agent = agent
        self._score = score

    async def run(
        self,
        engine: TokenGenerator,
        group: Group,
        rollout: Rollout,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        """Completes the rollout. `on_progress` is called after each turn and after the verdict."""
        has_next_turn = True
        while has_next_turn:
            has_next_turn = await self._agent(engine, group, rollout)
            on_progress()
        await self._score(group.problem, rollout)
        self.num_finished += 1
        on_progress()

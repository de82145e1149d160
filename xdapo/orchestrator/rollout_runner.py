"""Takes rollouts from their prompt to their verdicts, in training and in evaluation alike."""

from collections.abc import Callable
from typing import Protocol

from xdapo.engine.protocol import TokenGenerator
from xdapo.envs.agent_loop import AgentLoop, RolloutJob
from xdapo.types import Group, Problem, Rollout


class Scoring(Protocol):
    """Sets rollouts' verdicts or errors. `version` is the number of finished steps."""

    async def score_response(self, problem: Problem, rollout: Rollout, version: int) -> None: ...

    async def score_group(self, group: Group, version: int) -> None: ...


class RolloutRunner:
    """Runs an agent loop until each response ends, and has the responses scored."""

    def __init__(self, agent: AgentLoop, scorer: Scoring) -> None:
        self.num_finished = 0  # responses
        self._agent = agent
        self._scorer = scorer

    async def run(
        self,
        engine: TokenGenerator,
        group: Group,
        rollout: Rollout,
        version: Callable[[], int],
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        """Completes one response. `on_progress` is called after each turn and after its verdict."""
        await self._agent.run(RolloutJob(engine, group, rollout, version, on_progress))
        on_progress()
        if rollout.error is None:
            await self._scorer.score_response(group.problem, rollout, version())
        self.num_finished += 1
        on_progress()

    async def finish_group(self, group: Group, version: int) -> None:
        """Settles the verdicts that depend on siblings. Call it once each of them has run."""
        await self._scorer.score_group(group, version)

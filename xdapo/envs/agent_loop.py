"""Agent loops: what turns a problem into one finished rollout."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from xdapo.engine.protocol import Request, SamplingParams, TokenGenerator
from xdapo.errors import RunError
from xdapo.types import Group, Rollout, TokenSequence

_ATTEMPTS = 3


@dataclass(frozen=True)
class RolloutJob:
    """A rollout to complete, and what an agent loop needs of the run around it."""

    engine: TokenGenerator
    group: Group
    rollout: Rollout
    version: Callable[[], int] = lambda: 0  # of the current weights
    # Journals the rollout. It must follow each change with no await between, since a checkpoint
    # that held an unjournalled change would get it a second time from the journal.
    on_progress: Callable[[], None] = lambda: None


class AgentLoop(Protocol):
    """Generates a rollout, going on from whatever that holds already."""

    async def run(self, job: RolloutJob) -> None:
        """Completes the rollout's tokens, or sets its error."""


class SingleTurn:
    """Generates one response, and asks the engine again whenever that interrupts it."""

    def __init__(self, sampling: SamplingParams, wants_routes: bool = False) -> None:
        self.sampling = sampling
        self._wants_routes = wants_routes

    async def run(self, job: RolloutJob) -> None:
        await self.generate(job, job.rollout, self.sampling)

    async def generate(
        self, job: RolloutJob, sequence: TokenSequence, sampling: SamplingParams
    ) -> None:
        """Extends one of the rollout's sequences to the end of its turn."""
        sampling = replace(sampling, temperature=sequence.temperature)
        prompt, errors = sequence.prompt(job.group.problem).ids, []
        while sequence.finish is None:
            routes_from = sequence.num_routed if self._wants_routes else None
            request = Request(
                prompt, sequence.ids, sampling, sequence.seed, job.group.number, routes_from
            )
            generation = await job.engine.generate(request)
            sequence.extend(generation)
            if generation.error:
                errors.append(generation.error)
                if len(errors) == _ATTEMPTS:
                    raise RunError(f"the engine failed {_ATTEMPTS} times; first with {errors[0]}")

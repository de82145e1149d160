"""Agent loops: what turns a problem into one finished rollout."""

from dataclasses import replace
from typing import Protocol

from xdapo.engine.protocol import Request, SamplingParams, TokenGenerator
from xdapo.errors import RunError
from xdapo.types import Group, Rollout

_ATTEMPTS = 3


class AgentLoop(Protocol):
    """Generates a rollout one turn at a time. All its state is in the rollout."""

    async def __call__(self, engine: TokenGenerator, group: Group, rollout: Rollout) -> bool:
        """Extends the rollout by a turn, through any interruptions. Returns whether one follows."""


class SingleTurn:
    """Generates one response, and asks the engine again whenever that interrupts it."""

    def __init__(self, sampling: SamplingParams, wants_routes: bool = False) -> None:
        self.sampling = sampling
        self._wants_routes = wants_routes

    async def __call__(self, engine: TokenGenerator, group: Group, rollout: Rollout) -> bool:
        sampling = replace(self.sampling, temperature=rollout.temperature)
        errors = []
        while rollout.finish is None:
            routes_from = rollout.num_routed if self._wants_routes else None
            request = Request(
                group.problem.prompt, rollout.ids, sampling, rollout.seed, group.number, routes_from
            )
            generation = await engine.generate(request)
            rollout.extend(generation)
            if generation.error:
                errors.append(generation.error)
                if len(errors) == _ATTEMPTS:
                    raise RunError(f"the engine failed {_ATTEMPTS} times; first with {errors[0]}")
        return False

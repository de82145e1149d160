"""Agent loops: what turns a problem into one finished rollout."""

from dataclasses import replace
from typing import Protocol

from xdapo.engine.protocol import Generator, Request, Sampling
from xdapo.errors import RunError
from xdapo.rollout import Group, Rollout

_ATTEMPTS = 3


class AgentLoop(Protocol):
    async def __call__(self, engine: Generator, group: Group, rollout: Rollout) -> None:
        """Extends the rollout until it has a finish reason, through any interruptions."""


class SingleTurn:
    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling

    async def __call__(self, engine: Generator, group: Group, rollout: Rollout) -> None:
        sampling = replace(self._sampling, temperature=rollout.temperature)
        errors = []
        while rollout.finish is None:
            request = Request(
                group.problem.prompt, rollout.ids, sampling, rollout.seed, group.number
            )
            generation = await engine.generate(request)
            rollout.extend(generation)
            if generation.error:
                errors.append(generation.error)
                if len(errors) == _ATTEMPTS:
                    raise RunError(f"the engine failed {_ATTEMPTS} times; first with {errors[0]}")

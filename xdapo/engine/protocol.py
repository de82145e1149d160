"""What the rest of a run knows of an engine: token ids in, token ids and log-probs out."""

from dataclasses import dataclass
from typing import Protocol

from xdapo.types import Generation, Ids


@dataclass(frozen=True)
class SamplingParams:
    """Holds the settings that decide how tokens are drawn, and when a response ends."""

    max_tokens: int  # for the whole response, earlier parts included
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int | None = None
    min_tokens: int = 0
    stop_ids: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Request:
    """Asks an engine for a response to a prompt, or for the rest of one."""

    prompt: Ids
    response: Ids  # what an interrupted rollout already has
    sampling: SamplingParams
    seed: int  # with the position, this decides every draw
    group: int  # a group's requests start together, and lower numbers go first
    # For routing replay: how many tokens' experts are known. Those of later tokens are returned.
    routes_from: int | None = None


class TokenGenerator(Protocol):
    """Generates responses. Rollouts and evaluations need no more of an engine than this."""

    async def generate(self, request: Request) -> Generation:
        """Returns the new tokens, once the response ends or is interrupted."""


class Engine(TokenGenerator, Protocol):
    """A generator that can be interrupted, so that its weights can change."""

    async def interrupt(self) -> None:
        """Makes every request return what it has, and drops what was cached for it."""

"""What the rest of a run knows of an engine: token ids in, token ids and log-probs out."""

from dataclasses import dataclass
from typing import Protocol

from xdapo.types import Generation, Ids


@dataclass(frozen=True)
class Sampling:
    max_tokens: int  # for the whole response, earlier parts included
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int | None = None
    min_tokens: int = 0
    stop_ids: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Request:
    prompt: Ids
    response: Ids  # what an interrupted rollout already has
    sampling: Sampling
    seed: int  # with the position, this decides every draw
    group: int  # a group's requests start together, and lower numbers first
    routed: int | None = None  # asks for the experts of every token read after this many


class Generator(Protocol):
    async def generate(self, request: Request) -> Generation:
        """The new tokens, once the response ends or is interrupted."""


class Engine(Generator, Protocol):
    async def interrupt(self) -> None:
        """Makes every request return what it has, and drops what was cached for it."""

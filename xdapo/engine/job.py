"""A request while an engine works on it, and the rules that end a response."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from xdapo.engine.protocol import Request
from xdapo.types import FinishReason, Generation, Ids, Routes

Detokenize = Callable[[list[int]], str]  # the tokenizer's: from token ids to text


@dataclass(eq=False)
class Job:
    """Tracks one request inside an engine, with the tokens generated for it so far."""

    request: Request
    ids: list[int] = field(default_factory=list)  # the new tokens, after `request.response`
    logprobs: list[float] = field(default_factory=list)
    routes: list[Routes] = field(default_factory=list)  # in parts, from `request.routes_from` on
    finish: FinishReason | None = None
    row: int = -1  # in the embedded engine's runner
    is_preempted: bool = False  # it gave up its row, and waits to be prefilled again
    num_recomputed: int = 0  # how many of `ids` its last prefill read

    @property
    def position(self) -> int:
        """The length of the response so far, which is the next token's position in it."""
        return len(self.request.response) + len(self.ids)

    @property
    def length(self) -> int:
        """The length of the prompt and the response so far."""
        return len(self.request.prompt) + self.position

    def sequence(self) -> Ids:
        """Returns the prompt and all of the response so far."""
        parts = self.request.prompt, self.request.response, np.array(self.ids, np.int32)
        return np.concatenate(parts)

    def append(self, token: int, logprob: float, detokenize: Detokenize) -> None:
        """Adds a sampled token, and sets `finish` if the response ends with it."""
        sampling = self.request.sampling
        may_stop = self.position >= sampling.min_tokens
        self.ids.append(token)
        self.logprobs.append(logprob)
        if may_stop and (token in sampling.stop_ids or self._ends_stop_string(detokenize)):
            self.finish = FinishReason.STOP
        elif self.position >= sampling.max_tokens:
            self.finish = FinishReason.LENGTH

    def generation(self, version: int, error: str | None = None) -> Generation:
        """Returns the new tokens as the result of the request, whether or not it is finished."""
        ids, logprobs = np.array(self.ids, np.int32), np.array(self.logprobs, np.float32)
        routes = None
        if self.request.routes_from is not None and self.ids:
            # The model has not read the last token, so that one has no experts yet.
            routes = np.concatenate(self.routes)[: self.length - 1 - self.request.routes_from]
        return Generation(ids, logprobs, version, self.finish, error, routes)

    def _ends_stop_string(self, detokenize: Detokenize) -> bool:
        """Returns whether the last token completes a stop string."""
        stops = self.request.sampling.stop_strings
        if not stops:
            return False
        window = 1 + max(len(stop.encode()) for stop in stops)  # a token holds at least one byte
        tail = (self.request.response[-window:].tolist() + self.ids[-window:])[-window:]
        before, after = detokenize(tail[:-1]), detokenize(tail)
        return any(after.count(stop) > before.count(stop) for stop in stops)

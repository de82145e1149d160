"""A request while an engine works on it, and the rules that end a response."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from xdapo.engine.protocol import Request
from xdapo.engine.stop_strings import Detokenize, StopStrings
from xdapo.types import FinishReason, Generation, Ids, Routes


class RouteBuffer:
    """Collects routes that arrive a token at a time, and converts them all in one call.

    It keeps their bytes, since an array for each token would cost microseconds and more memory.
    """

    def __init__(self, first: Routes, convert: Callable[[Routes], Routes]) -> None:
        self.data = bytearray(first.tobytes())  # append those of later parts
        self._row = np.dtype((first.dtype, first.shape[1:]))
        self._convert = convert

    def routes(self) -> Routes:
        """Returns the converted routes. They may be a view of `data`, which then cannot grow."""
        return self._convert(np.frombuffer(self.data, self._row))


@dataclass(eq=False, slots=True)
class Job:
    """Tracks one request inside an engine, with the tokens generated for it so far."""

    request: Request
    ids: list[int] = field(default_factory=list)  # the new tokens, after `request.response`
    logprobs: list[float] = field(default_factory=list)
    routes: list[Routes] = field(default_factory=list)  # in parts, from `request.routes_from` on
    route_buffer: RouteBuffer | None = None  # vLLM's routes, in place of `routes`
    finish: FinishReason | None = None
    row: int = -1  # in the embedded engine's runner
    is_preempted: bool = False  # it gave up its row, and waits to be prefilled again
    num_recomputed: int = 0  # how many of `ids` its last prefill read
    # These follow from the request. With thousands of jobs, reading it for each token is slow.
    _stop_ids: frozenset[int] = field(init=False, repr=False)
    _max_new_tokens: int = field(init=False, repr=False)
    _has_stop_strings: bool = field(init=False, repr=False)
    _stop_strings: StopStrings | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        sampling = self.request.sampling
        self._stop_ids, self._has_stop_strings = sampling.stop_ids, bool(sampling.stop_strings)
        self._max_new_tokens = sampling.max_tokens - len(self.request.response)

    @property
    def position(self) -> int:
        """The length of the response so far, which is the next token's position in it."""
        return len(self.request.response) + len(self.ids)

    @property
    def length(self) -> int:
        """The length of the prompt and the response so far."""
        return len(self.request.prompt) + len(self.request.response) + len(self.ids)

    def sequence(self) -> Ids:
        """Returns the prompt and all of the response so far."""
        parts = self.request.prompt, self.request.response, np.array(self.ids, np.int32)
        return np.concatenate(parts)

    def append(self, token: int, logprob: float, detokenize: Detokenize) -> None:
        """Adds a sampled token, and sets `finish` if the response ends with it."""
        request, ids, strings = self.request, self.ids, self._stop_strings
        if self._has_stop_strings and not strings:
            stops, earlier = request.sampling.stop_strings, request.response.tolist() + ids
            strings = self._stop_strings = StopStrings(stops, earlier, detokenize)
        ids.append(token)
        self.logprobs.append(logprob)
        is_stop = (
            strings and strings.may_end_with(token) and strings.is_completed(request.response, ids)
        ) or token in self._stop_ids
        if is_stop and self.position > request.sampling.min_tokens:
            self.finish = FinishReason.STOP
        elif len(ids) >= self._max_new_tokens:
            self.finish = FinishReason.LENGTH

    def generation(self, version: int, error: str | None = None) -> Generation:
        """Returns the new tokens as the result of the request, whether or not it is finished."""
        ids, logprobs = np.array(self.ids, np.int32), np.array(self.logprobs, np.float32)
        routes = None
        if self.request.routes_from is not None and self.ids:
            buffer = self.route_buffer
            routes = buffer.routes() if buffer else np.concatenate(self.routes)
            # The model has not read the last token, so that one has no experts yet.
            routes = routes[: self.length - 1 - self.request.routes_from]
        return Generation(ids, logprobs, version, self.finish, error, routes)

"""A request while an engine works on it, and the rules that end a response."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import groupby

import numpy as np

from xdapo.engine.protocol import Request
from xdapo.types import FinishReason, Generation, Ids, Routes

Detokenize = Callable[[list[int]], str]  # the tokenizer's: from token ids to text

_MAX_CHARACTER_BYTES = 4


class _StopStrings:
    """Watches one response for its stop strings.

    Decoding takes tens of microseconds, so the last tokens are decoded only when their own texts,
    which are cached, could join up to a stop string.
    """

    __slots__ = ("_detokenize", "_inert", "_patterns", "_stops", "_text", "_token_text", "_window")

    def __init__(self, stops: tuple[str, ...], earlier: list[int], detokenize: Detokenize) -> None:
        self._stops = stops
        self._detokenize = detokenize
        self._window = 1 + max(len(stop.encode()) for stop in stops)  # a token has a byte or more
        self._token_text = _token_texts(detokenize)
        self._inert = _inert_tokens(stops, detokenize)
        self._patterns = _possible_stops(stops), _possible_starts(stops)
        # The end of the response, from where a stop string could have begun. Mostly it is empty.
        self._text = "".join(map(self._token_text, earlier[-self._window :]))

    def may_end_with(self, token: int) -> bool:
        """Returns whether this token could complete a stop string. Call it for each token."""
        if not self._text and token in self._inert:
            return False
        (stops, starts), text = self._patterns, self._text + self._token_text(token)
        if not starts.search(text):
            self._inert.add(token)
        start = starts.search(text, max(len(text) - self._window, 0))
        self._text = text[start.start() :] if start else ""
        return stops.search(text) is not None

    def is_completed(self, response: Ids, new_ids: list[int]) -> bool:
        """Returns whether the last of `new_ids` does complete a stop string."""
        # SentencePiece garbles a whole run of byte tokens if it starts inside a character.
        for size in range(self._window, self._window + _MAX_CHARACTER_BYTES):
            tail = (response[-size:].tolist() + new_ids[-size:])[-size:]
            after = self._detokenize(tail)
            if not after.startswith("\ufffd"):
                break
        before = self._detokenize(tail[:-1])
        return any(after.count(stop) > before.count(stop) for stop in self._stops)


@lru_cache(maxsize=4)
def _token_texts(detokenize: Detokenize) -> Callable[[int], str]:
    """Returns a cached function that gives the text which a token adds to a response."""

    @cache
    def token_text(token: int) -> str:
        # It is decoded after itself, since SentencePiece drops the first token's leading space.
        return detokenize([token, token])[len(detokenize([token])) :]

    return token_text


@lru_cache(maxsize=16)
def _inert_tokens(stops: tuple[str, ...], detokenize: Detokenize) -> set[int]:
    """Returns the set, shared by all jobs, of the tokens found to begin none of these stops."""
    return set()


@lru_cache(maxsize=256)
def _possible_starts(stops: tuple[str, ...]) -> re.Pattern[str]:
    """Returns a pattern that finds a stop string's first character, or a part of any character."""
    return re.compile("|".join(["\ufffd", *(re.escape(stop[:1]) for stop in stops)]))


@lru_cache(maxsize=256)
def _possible_stops(stops: tuple[str, ...]) -> re.Pattern[str]:
    """Returns a pattern that finds the stop strings in the joined texts of single tokens.

    There a character that is split between tokens shows as several of U+FFFD.
    """

    def pattern(stop: str) -> str:
        runs = ("".join(run) for _, run in groupby(stop, str.isascii))
        return "".join(re.escape(run) if run.isascii() else f"[{run}\ufffd]+" for run in runs)

    return re.compile("|".join(map(pattern, stops)))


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
    _stop_strings: _StopStrings | None = field(default=None, init=False, repr=False)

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
            strings = self._stop_strings = _StopStrings(stops, earlier, detokenize)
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

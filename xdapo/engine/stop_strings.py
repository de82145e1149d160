"""Finds the token that completes a stop string, and decodes as little as it can."""

import re
from collections.abc import Callable
from functools import cache, lru_cache
from itertools import groupby

from xdapo.types import Ids

Detokenize = Callable[[list[int]], str]  # the tokenizer's: from token ids to text

_MAX_CHARACTER_BYTES = 4


class StopStrings:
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

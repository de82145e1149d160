"""Finds evaluation questions that training holds in other wrapping, which ids cannot show."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

_TOKEN = re.compile(r"\w+|[-+*/=<>^]")
_NGRAM = 8  # tokens; a shorter question is within others by chance


def near_copies(
    questions: Mapping[str, str], others: Mapping[str, str]
) -> tuple[set[str], set[str]]:
    """Returns each side's ids of the questions that contain, or are within, one of the other side.

    Letter case, spacing and punctuation do not count.
    """
    ours, theirs = _normalized(questions), _normalized(others)
    pairs = [*_contained_pairs(ours, theirs), *((a, b) for b, a in _contained_pairs(theirs, ours))]
    return {a for a, _ in pairs}, {b for _, b in pairs}


def _normalized(questions: Mapping[str, str]) -> dict[str, str]:
    return {key: f" {' '.join(_TOKEN.findall(text.lower()))} " for key, text in questions.items()}


def _contained_pairs(inner: dict[str, str], outer: dict[str, str]) -> Iterator[tuple[str, str]]:
    """Yields the keys of each `inner` text that is within an `outer` one, and of that one."""
    # Indexed by the middle n-gram, since instructions that many questions share are at the ends.
    by_middle: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for key, text in inner.items():
        tokens = text.split()
        if len(tokens) >= _NGRAM:
            start = (len(tokens) - _NGRAM) // 2
            by_middle[tuple(tokens[start : start + _NGRAM])].append(key)
    for key, text in outer.items():
        tokens = text.split()
        ngrams = zip(*(tokens[start:] for start in range(_NGRAM)), strict=False)
        for ngram in by_middle.keys() & set(ngrams):
            for inner_key in by_middle[ngram]:
                if inner[inner_key] in text:
                    yield inner_key, key

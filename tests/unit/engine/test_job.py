"""Stop strings, against a search of the whole decoded response after every token, and routes."""

import random
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from generation import request
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from xdapo.engine.job import Job, RouteBuffer
from xdapo.types import FinishReason

CHARACTERS = "ab. \n<>é答案🙂"  # of one to four bytes


def random_text(rng, length):
    return "".join(rng.choices(CHARACTERS, k=length))


def byte_level(rng, text):
    """Returns a decoder like Qwen's, and the text in tokens that end anywhere in a character."""
    bytes_ = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    [(symbols, _)] = bytes_.pre_tokenize_str(text)
    return decoders.ByteLevel(), cut(rng, symbols)


def sentencepiece(rng, text):
    """Returns a decoder like Llama 2's, and the text in tokens, of which some are single bytes."""
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokens = []
    for piece in cut(rng, text):
        if rng.random() < 0.4:
            tokens += [f"<0x{byte:02X}>" for byte in piece.encode()]
        else:
            tokens.append(piece.replace(" ", "▁"))
    return decoders.Sequence([*steps, decoders.Strip(" ", left=1)]), tokens


def cut(rng, text):
    borders = [0, *(n for n in range(1, len(text)) if rng.random() < 0.5), len(text)]
    return [text[start:end] for start, end in pairwise(borders)]


def tokenized(split, rng, text):
    decoder, tokens = split(rng, text)
    vocabulary = {token: index for index, token in enumerate(dict.fromkeys(tokens))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.decoder = decoder
    return [vocabulary[token] for token in tokens], tokenizer.decode


def feed(ids, decode, resumed=0, **sampling):
    job = Job(request(response=ids[:resumed], max_tokens=len(ids), **sampling))
    while not job.finish:
        job.append(ids[job.position], -1.0, decode)
    return job.finish, job.position


@pytest.mark.parametrize("split", [byte_level, sentencepiece])
def test_a_response_ends_with_the_token_that_completes_its_first_stop_string(split):
    stopped = 0
    for seed in range(2000):
        rng = random.Random(seed)
        text = random_text(rng, 30)
        ids, decode = tokenized(split, rng, text)
        start = rng.randrange(len(text))
        stops = [random_text(rng, rng.randint(1, 4)), text[start : start + rng.randint(1, 6)]]
        stops = tuple(stops[: rng.randint(1, 2)])
        ends = [n for n in range(len(ids) + 1) if any(s in decode(ids[:n]) for s in stops)]
        expected = (FinishReason.STOP, ends[0]) if ends else (FinishReason.LENGTH, len(ids))
        resumed = rng.choice([0, rng.randrange(expected[1])])
        assert feed(ids, decode, resumed, stop_strings=stops) == expected, (seed, text, stops)
        stopped += bool(ends)
    assert 1000 < stopped < 1900


def letters(ids):
    return bytes(ids).decode()


@pytest.mark.parametrize(("min_tokens", "length"), [(0, 3), (2, 3), (3, 7), (6, 7), (7, 8)])
def test_a_stop_string_counts_only_if_it_ends_after_min_tokens(min_tokens, length):
    ids = list(b"xabyyabz")
    assert feed(ids, letters, stop_strings=("ab",), min_tokens=min_tokens)[1] == length


def test_text_without_a_stop_string_is_decoded_only_once_for_each_distinct_token():
    calls = []

    def decode(ids):
        calls.append(ids)
        return letters(ids)

    ids = list(b"a b.\n" * 200)
    assert feed(ids, decode, stop_strings=("b ", "\n\n", "é")) == (FinishReason.LENGTH, 1000)
    assert len(calls) <= 2 * len(set(ids))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_buffered_routes_outlive_the_arrays_that_they_came_in(dtype):
    routes = np.random.default_rng(0).integers(200, size=(5, 3, 2)).astype(dtype)
    job, batch = Job(replace(request([1, 2, 3]), routes_from=0), ids=[4, 5]), routes.copy()
    job.route_buffer = RouteBuffer(batch[:3], lambda rows: rows[:, 1:])
    job.route_buffer.data += batch[3:].tobytes()
    batch[:] = 0
    assert np.array_equal(job.generation(0).routes, routes[:4, 1:])

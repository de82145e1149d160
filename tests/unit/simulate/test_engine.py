"""The virtual engine, against one that decodes token by token."""

import math
import random

import pytest

from xdapo.simulate.costs import Costs
from xdapo.simulate.engine import Sequence, VirtualEngine

COSTS = Costs(decode_s=1, sequence_s=0.1, cached_token_s=0.01, prefill_token_s=0.5, train_token_s=2)


def token_by_token(lengths, prompt, slots):
    """One response in each group, so that none shares a prompt."""
    waiting, made, clock, ends = list(range(len(lengths))), {}, 0.0, {}
    while waiting or made:
        while waiting and len(made) < slots:
            made[waiting.pop(0)] = 0
            clock += 0.5 * prompt
        clock += 1 + 0.1 * len(made) + 0.01 * sum(prompt + count for count in made.values())
        made = {n: count + 1 for n, count in made.items()}
        ends |= {n: clock for n, count in made.items() if count == lengths[n]}
        made = {n: count for n, count in made.items() if n not in ends}
    return ends


def run_dry(engine):
    ends = {}
    while (when := engine.next_event()) < math.inf:
        ends |= {sequence.group: when for sequence in engine.run_to_event()}
    return ends


def test_jumping_between_events_is_decoding_token_by_token():
    lengths = random.Random(0).choices(range(1, 60), k=40)
    engine = VirtualEngine(COSTS, max_requests=7, prompt_tokens=5)
    engine.add([Sequence(n, 0, length) for n, length in enumerate(lengths)], now=0)
    assert run_dry(engine) == pytest.approx(token_by_token(lengths, 5, 7))


def test_a_small_cache_ends_every_response_but_later():
    ends = []
    for size in (10**6, 90):
        engine = VirtualEngine(COSTS.replace(cached_tokens=size), 7, 5)
        engine.add([Sequence(n, 0, 50) for n in range(7)], now=0)
        ends.append(run_dry(engine))
    assert len(ends[1]) == 7 and max(ends[1].values()) > 2 * max(ends[0].values())

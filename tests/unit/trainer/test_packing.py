"""How samples fill packs, and how a pack is laid out as a row."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import ids, make_group, make_rollout, one_update

from xdapo.model.layout import lay_out
from xdapo.trainer.packing import fill_packs

seeded = settings(derandomize=True, database=None, deadline=None)


@seeded
@given(st.lists(st.lists(st.integers(255, 257), min_size=1, max_size=6), min_size=1, max_size=8))
def test_a_layout_holds_every_sequence_and_each_distinct_beginning_once(sequences):
    layout = lay_out([ids(sequence) for sequence in sequences])
    for sequence, path in zip(sequences, layout.paths, strict=True):
        assert layout.ids[path].tolist() == sequence
        assert layout.positions[path].tolist() == list(range(len(sequence)))
    assert len(layout.ids) == len({tuple(s[: n + 1]) for s in sequences for n in range(len(s))})


@seeded
@given(st.integers(0, 10**6), st.integers(60, 400))
def test_packs_hold_each_sample_once_within_their_size(seed, pack_tokens):
    rng = np.random.default_rng(seed)
    groups = [
        make_group(
            [
                make_rollout(rng.integers(999, size=rng.integers(1, 41)), rng.normal())
                for _ in range(6)
            ],
            number,
            rng.integers(999, size=rng.integers(1, 21)),
        )
        for number in range(5)
    ]
    update = one_update(groups)
    packs = fill_packs(update.samples, pack_tokens)
    assert sorted(id(s) for pack in packs for s in pack.samples) == sorted(map(id, update.samples))
    for pack in packs:
        assert len(lay_out([s.inputs for s in pack.samples]).ids) <= pack.tokens <= pack_tokens

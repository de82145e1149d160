"""How packs are balanced over the ranks."""

import numpy as np
import pytest
from tiny import make_group, make_rollout, one_update

from xdapo.trainer.rank_assignment import assign_packs


@pytest.mark.parametrize("rank_count", [2, 8, 32])
def test_the_packs_of_a_pass_take_about_equally_long_on_every_rank(rank_count):
    rng = np.random.default_rng(rank_count)
    lengths = (1490 * rng.lognormal(0, 0.7, (32, 1)) * rng.lognormal(0, 0.5, (32, 16))).astype(int)
    groups = [
        make_group([make_rollout([1] * min(n, 8192), rng.normal()) for n in row], number, [1] * 200)
        for number, row in enumerate(lengths)
    ]
    update = one_update(groups)
    by_rank = assign_packs(update.samples, 32768, rank_count, hidden_size=4096)
    packs = [pack for microbatches in by_rank for pack in microbatches]
    assert sorted(id(s) for pack in packs for s in pack.samples) == sorted(map(id, update.samples))
    assert max(pack.tokens for pack in packs) <= 32768
    work = np.array([[pack.work for pack in microbatches] for microbatches in by_rank])
    assert work.sum() / (rank_count * work.max(axis=0).sum()) > 0.93

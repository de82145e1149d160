"""Which responses an update trains on."""

import pytest
from tiny import make_group, make_rollout, one_update


def test_a_response_that_the_judger_failed_on_is_left_out_of_its_groups_statistics():
    failed = make_rollout([7, 7, 7])
    failed.error = "boom"
    group = make_group([make_rollout([5], 1.0), failed, make_rollout([6], -1.0)])
    update = one_update([group])
    assert [s.advantage for s in update.samples] == pytest.approx([0.5**0.5, -(0.5**0.5)], abs=1e-5)
    assert update.tokens == 2

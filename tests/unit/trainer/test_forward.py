"""The forward pass keeps the responses of a pack apart."""

import pytest
import torch
from tiny import ALL, make_group, make_model, make_rollout, one_update
from training import experiment, make_worker

from xdapo.trainer.packing import fill_packs


@pytest.mark.parametrize("name", ALL)
def test_altering_one_response_leaves_the_others_in_its_pack_alone(name):
    policy = make_worker(make_model(name), experiment()).policy

    def scores(first):
        rollouts = [make_rollout(first, 1.0), make_rollout([90, 91, 92], -1.0)]
        update = one_update([make_group(rollouts)])
        [pack] = fill_packs(update.samples, 100)
        with torch.no_grad():
            return policy(pack)[0].split([len(first), 3])

    (a, b), (altered, same_b) = scores([10, 11, 12, 13]), scores([20, 21, 22, 13])
    assert abs(a[-1] - altered[-1]) > 1e-2
    assert torch.allclose(b, same_b, atol=1e-6)

"""Episodes of several turns and sequences, against the plain reference. test_ranks.py has ranks."""

import pytest
import reference
from loss_cases import LOSSES
from tiny import make_model
from training import episodes, experiment, train

from xdapo import config as c


@pytest.mark.parametrize("name", ["dapo", *LOSSES])
@pytest.mark.parametrize("pack_tokens", [52, 999])
def test_each_loss_matches_the_reference(name, pack_tokens):
    start = make_model()
    config = experiment(LOSSES.get(name, c.PolicyLoss()), updates=2, pack_tokens=pack_tokens)
    groups = episodes(start)
    _, metrics, updates = train(start, config, groups)
    reference.check_updates(start, groups, config, updates, metrics, frozen=start)


def test_a_model_that_cannot_be_packed_matches_too():
    start, config = make_model("gemma2_soft_caps"), experiment()
    groups = episodes(start)
    _, metrics, updates = train(start, config, groups)
    reference.check_updates(start, groups, config, updates, metrics)

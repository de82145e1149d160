"""A step with each loss, against helpers/reference.py. test_ranks.py has them on two ranks."""

import pytest
import reference
from loss_cases import LOSSES
from tiny import make_model
from training import batch, experiment, train


@pytest.mark.parametrize("name", LOSSES)
def test_value_and_gradient_are_the_references_in_small_packs_and_chunks(name):
    start = make_model()
    groups = batch(start)
    config = experiment(LOSSES[name].replace(chunk_tokens=7), updates=2, pack_tokens=64)
    _, metrics, updates = train(start, config, groups, lr=0.01)
    reference.check_updates(start, groups, config, updates, metrics, frozen=start)
    assert metrics["train/max_log_ratio"] > 0.1  # so the second update tests clips and the KL term
    assert ("train/kl" in metrics) == bool(config.loss.kl_coef)


@pytest.mark.parametrize("name", ["gemma2_soft_caps", "qwen3_5_recurrent"])
def test_all_the_terms_together_hold_on_other_architectures(name):
    start = make_model(name)
    groups, config = batch(start), experiment(LOSSES["everything"], updates=2)
    _, metrics, updates = train(start, config, groups, lr=0.01)
    reference.check_updates(start, groups, config, updates, metrics, frozen=start)

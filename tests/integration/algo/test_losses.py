"""Every loss and estimator against tests/reference.py. test_ranks.py has them on two ranks."""

import copy

import pytest
import reference
import torch
from loss_cases import ESTIMATORS, LOSSES
from tiny import make_model
from training import batch, experiment, make_worker, take_step, train

from xdapo import config as c
from xdapo.algo.advantages import gae
from xdapo.algo.loss import kl_estimate
from xdapo.errors import InputError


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


def test_the_engines_logprobs_spare_a_pass_and_the_mismatch_is_still_of_unchanged_weights():
    start = make_model()
    groups, loss = batch(start), LOSSES["engines_logprobs"]
    _, ours, _ = train(start, experiment(loss, updates=2), groups, lr=0.1)
    _, usual, _ = train(start, experiment(updates=2), groups, lr=0.1)
    _, first_update, _ = train(start, experiment(), groups[:2])
    assert ours["train/forward_tokens"] == 0 < usual["train/forward_tokens"]
    assert ours["mismatch/abs_mean"] == pytest.approx(first_update["mismatch/abs_mean"])


def test_the_reference_stays_the_starting_model_and_exists_only_with_a_kl_term():
    start = make_model()
    groups, config = batch(start), experiment(LOSSES["kl_k2"])
    worker = make_worker(copy.deepcopy(start), config)
    kls = [take_step(worker, config, groups, 0.01)["train/kl"] for _ in range(2)]
    assert kls[0] < 1e-9 < 0.01 < kls[1]
    assert make_worker(start, experiment())._frozen is None


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_kl_estimates_hold_at_the_extremes(estimator):
    x = torch.tensor([-100.0, -21, -3, -2, -1e-3, 0, 0.5, 9, 12, 100], requires_grad=True)
    ours, expected = kl_estimate(estimator, x), reference.kl(x, estimator)
    assert torch.allclose(ours, expected, atol=1e-6)
    assert torch.allclose(
        *(torch.autograd.grad(y.sum(), x)[0] for y in (ours, expected)), atol=1e-6
    )


def test_gae_is_the_recursion_and_never_crosses_responses():
    lengths, rewards = [1, 300, 2, 64, 65], [1.0, -1.0, 0.5, 2.0, 0.0]
    values = torch.randn(sum(lengths), generator=torch.Generator().manual_seed(0))
    per_token = torch.tensor(rewards).repeat_interleave(torch.tensor(lengths))
    for critic in (c.Critic(), c.Critic(gamma=1, lam=1), c.Critic(lam=0)):
        parts = zip(values.split(lengths), rewards, strict=True)
        expected = [a for v, reward in parts for a in reference.gae(v.tolist(), reward, critic)]
        assert gae(critic, values, per_token, lengths).tolist() == pytest.approx(expected, abs=1e-4)


def test_the_value_head_has_a_learning_rate_of_its_own():
    start = make_model()
    config = experiment(LOSSES["critic"], lr=1e-3, weight_decay=0)
    worker, _, [(before, _)] = train(start, config, batch(start), lr=5e-4)  # half, as in warm-up
    moves = (reference.flat(worker.optimizer.masters) - before).abs()
    assert (moves[:-33].max(), moves[-33:].max()) == pytest.approx((5e-4, 0.015), rel=1e-2)


@pytest.mark.parametrize(
    "function", [lambda new, *_: new.mean(), lambda _, old, __: old, lambda *_: 1]
)
def test_a_users_loss_of_the_wrong_form_is_refused(function):
    start = make_model()
    with pytest.raises(InputError, match="a loss for each of a response's"):
        train(start, experiment(c.PolicyLoss(type=function)), batch(start))


def test_a_type_brings_its_own_defaults_unless_they_are_given():
    gspo = c.PolicyLoss(clip_high=0.5, tis_cap=3).replace(type="gspo", clip_low=0.1)
    assert (gspo.clip_low, gspo.clip_high, gspo.dual_clip, gspo.tis_cap) == (0.1, 4e-4, None, 3)
    assert gspo.replace(type="vanilla") == c.PolicyLoss(tis_cap=3)
    assert (LOSSES["dr_grpo"].advantage, LOSSES["rloo"].advantage) == ("centred", "rloo")
    assert c.PolicyLoss(type="reference:reinforce") == LOSSES["custom"]


@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ("cpu", torch.float32),
        ("cpu", torch.bfloat16),
        pytest.param("cuda", torch.bfloat16, marks=pytest.mark.gpu),
    ],
)
def test_offload_on_one_device_keeps_the_optimizer_on_the_host_and_changes_nothing(device, dtype):
    start, workers = make_model().to(device), []
    for offload in (False, True):
        config = experiment(offload=offload, updates=2, pack_tokens=64)
        model = copy.deepcopy(start).to("cpu" if offload else device)
        workers.append(make_worker(model, config, dtype, device=start.device))
        take_step(workers[-1], config, batch(start), 1e-3)
    usual, offloaded = (reference.flat(worker.policy.parameters()) for worker in workers)
    assert reference.relative_error(offloaded, usual) < 1e-3 * (device == "cuda") + 1e-9
    held = {t for kind in workers[1].optimizer.tensors().values() for t in kind.values()}
    assert all(tensor.is_cpu for tensor in held) and not held & {*workers[1].policy.parameters()}

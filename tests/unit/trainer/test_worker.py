"""A worker's step on a tiny model, with its gradient against helpers/reference.py."""

import copy

import numpy as np
import pytest
import reference
import torch
from loss_cases import LOSSES
from tiny import make_group, make_model, make_rollout
from training import batch, expected_gradient, experiment, make_worker, take_step, train

from xdapo import config as c
from xdapo.errors import RunError
from xdapo.trainer.parallel_dims import ParallelDims
from xdapo.types import FinishReason


@pytest.mark.parametrize(
    "config",
    [
        experiment(c.PolicyLoss(mode="eager")),
        experiment(c.PolicyLoss(type="grpo"), pack_tokens=60),
        experiment(c.PolicyLoss(tis_cap=None), activation_checkpointing=False),
        experiment(overlong=c.Overlong(filter=True)),
    ],
    ids=["eager", "grpo", "no_tis_no_checkpointing", "overlong_filter"],
)
def test_each_option_gives_the_references_gradient(config):
    model = make_model("qwen3")
    groups = batch(model)
    expected, _ = expected_gradient(model, config, groups, mask_cut_off=bool(config.overlong))
    _, _, [(_, gradient)] = train(model, config, groups)
    assert reference.relative_error(gradient, expected) < 1e-5


def test_later_updates_and_passes_are_clipped_against_the_weights_before_the_step():
    start = make_model()
    groups = batch(start)
    config = experiment(c.PolicyLoss(dual_clip=1.5), updates=2, passes=2, pack_tokens=64)
    _, metrics, updates = train(start, config, groups, lr=0.01)
    assert metrics["train/updates"] == len(updates) == 4
    assert metrics["train/clip_fraction"] > 0.1
    for (weights, gradient), part in zip(updates, [groups[:2], groups[2:]] * 2, strict=True):
        model = copy.deepcopy(start)
        torch.nn.utils.vector_to_parameters(weights, model.parameters())
        expected = reference.gradient(model, reference.update_loss(model, start, part, config.loss))
        assert reference.relative_error(gradient, expected) < 1e-5


def test_bad_engine_logprobs_are_masked_out():
    model = make_model()
    groups = batch(model)
    good = groups[0].rollouts[1]
    logprobs = good.logprobs.copy()
    logprobs[[0, 5, 6]] = np.nan, -np.inf, np.inf
    logprobs[9] = -100.0
    groups[0].rollouts[1] = make_rollout(good.ids, good.verdict.reward, logprobs=logprobs)
    groups[1].rollouts[0] = make_rollout([4, 5, 6], 1.0, logprobs=[-1.0])  # two are missing
    expected, _ = expected_gradient(model, experiment(), groups)
    _, _, [(_, gradient)] = train(model, experiment(), groups)
    assert reference.relative_error(gradient, expected) < 1e-5


def test_an_update_with_everything_masked_is_skipped():
    model = make_model()
    group = make_group(
        [make_rollout([5, 6], reward, finish=FinishReason.LENGTH) for reward in (1, -1)]
    )
    worker, metrics, _ = train(model, experiment(overlong=c.Overlong(filter=True)), [group])
    assert (metrics["train/updates"], metrics["train/skipped_updates"]) == (0, 1)
    assert metrics["train/loss"] is None
    assert reference.flat(worker.optimizer.masters).equal(reference.flat(model.parameters()))


def test_a_step_with_fewer_groups_than_updates_makes_one_for_each_group():
    model = make_model()
    _, metrics, _ = train(model, experiment(updates=8), batch(model)[:3])
    assert metrics["train/updates"] == 3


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
    assert make_worker(start, experiment())._reference is None


def test_non_finite_gradients_change_nothing_and_three_in_a_row_stop_the_run():
    model = make_model()
    groups, before = batch(model), reference.flat(model.parameters())
    worker = make_worker(model, experiment())
    next(model.parameters()).register_hook(lambda gradient: gradient * torch.nan)
    for _ in range(2):
        assert take_step(worker, experiment(), groups, 0.1)["train/skipped_updates"] == 1
    with pytest.raises(RunError, match="not finite in 3 updates"):
        take_step(worker, experiment(), groups, 0.1)
    assert reference.flat(model.parameters()).equal(before)


def test_an_abandoned_step_ends_at_its_next_pack_and_makes_no_update():
    model = make_model()
    groups, before = batch(model), reference.flat(model.parameters())
    config, passes = experiment(pack_tokens=60), []
    worker = make_worker(model, config, is_abandoned=lambda: bool(passes))
    worker.policy.register_forward_hook(lambda *_: passes.append(1))
    with pytest.raises(RunError, match="abandoned"):
        take_step(worker, config, groups, 0.1)
    assert len(passes) == 1
    assert reference.flat(model.parameters()).equal(before)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_activation_checkpointing_runs_each_layer_again_in_backward(checkpointing):
    model = make_model()
    groups, calls = batch(model), []
    worker = make_worker(model, experiment(activation_checkpointing=checkpointing))
    model.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    take_step(worker, experiment(), groups, 1e-3)
    assert len(calls) == 1 + checkpointing


@pytest.mark.parametrize(("count", "runs"), [(0, [1, 1, 1]), (2, [2, 2, 1]), (9, [2, 2, 2])])
def test_only_the_first_layers_are_checkpointed(count, runs):
    model, config = make_model(num_hidden_layers=3), experiment(checkpointed_layers=count)
    groups, calls = batch(model), []
    expected, _ = expected_gradient(model, config, groups)
    assert reference.relative_error(train(model, config, groups)[2][0][1], expected) < 1e-5
    worker = make_worker(model, config)
    for layer in model.model.layers:
        layer.self_attn.register_forward_pre_hook(lambda attn, _: calls.append(attn.layer_idx))
    take_step(worker, config, groups, 1e-3)
    assert [calls.count(index) for index in range(3)] == runs


def test_the_cache_is_emptied_before_the_moments_are_made(monkeypatch):
    model, events = make_model(), []
    worker = make_worker(model, experiment())
    assert "_moments" not in vars(worker.optimizer)
    worker._dims = ParallelDims(torch.device("cuda"))
    for name in ("reset_peak_memory_stats", "max_memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda _: 0)
    monkeypatch.setattr(
        torch.cuda, "empty_cache", lambda: events.append("_moments" in vars(worker.optimizer))
    )
    worker.policy.register_forward_hook(lambda *_: events.append(set(vars(worker.optimizer))))
    take_step(worker, experiment(), batch(model), 1e-3)
    before, at_first_pack, after = events
    assert not before and "_moments" in at_first_pack and after is True


def test_running_out_of_memory_names_the_settings():
    def fail(*_):
        raise torch.OutOfMemoryError("Tried to allocate 2.00 GiB")

    model = make_model()
    groups, worker = batch(model), make_worker(model, experiment())
    worker.policy.register_forward_hook(fail)
    with pytest.raises(RunError, match=r"(?s)trainer\.pack_tokens.*2\.00 GiB"):
        take_step(worker, experiment(), groups, 1e-3)

"""The trainer's gradient, before clipping, against tests/reference.py."""

import copy
import itertools

import numpy as np
import pytest
import reference
import torch
from tiny import (
    ALL,
    FAST,
    PLAIN,
    make_group,
    make_model,
    make_rollout,
    one_update,
)
from training import (
    batch,
    expected_gradient,
    experiment,
    make_worker,
    plain_varlen,
    take_step,
    train,
)

from xdapo import config as c
from xdapo.errors import RunError
from xdapo.model import attention
from xdapo.trainer.packing import fill_packs
from xdapo.types import Finish


@pytest.mark.parametrize("name", ALL)
def test_gradient_is_the_references_whatever_the_pack_size_chunk_size_and_order(name):
    model = make_model(name)
    groups = batch(model)
    expected, loss = expected_gradient(model, experiment(), groups)
    reordered = [
        make_group(group.rollouts[::-1], 9 - group.number, group.problem.prompt)
        for group in groups[::-1]
    ]
    cases = list(itertools.product((52, 100, 32768), (1, 7, 512), (groups, reordered)))
    pack_counts = set()
    for pack_tokens, chunk_tokens, order in cases[:2] if name in PLAIN else cases:
        config = experiment(c.PolicyLoss(chunk_tokens=chunk_tokens), pack_tokens=pack_tokens)
        worker, metrics, [(_, gradient)] = train(model, config, order)
        assert worker.policy.packs_sequences == (name not in PLAIN)
        assert reference.relative_error(gradient, expected) < 1e-5
        assert metrics["train/loss"] == pytest.approx(loss, abs=1e-5)
        assert metrics["train/grad_norm"] == pytest.approx(expected.norm().item(), rel=1e-4)
        assert 0 < metrics["train/tis_capped_fraction"] < 1
        pack_counts.add(metrics["train/packs"])
    assert name in PLAIN or (min(pack_counts) == 1 and max(pack_counts) >= 4)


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


@pytest.mark.parametrize(
    ("device", "backend"), [("cpu", "aot_eager"), pytest.param("cuda", None, marks=pytest.mark.gpu)]
)
def test_compiled_layers_give_the_references_gradient(device, backend):
    """On a CPU the graphs are traced but not turned into C++, which would take minutes."""
    model, config = make_model().to(device), experiment(compile=True, pack_tokens=100)
    groups, graphs = batch(model), torch._dynamo.utils.counters["stats"]
    before = graphs["unique_graphs"]
    with torch.compiler.set_stance(force_backend=backend):
        _, _, [(_, gradient)] = train(model, config, groups)
    assert graphs["unique_graphs"] > before
    assert reference.relative_error(gradient, expected_gradient(model, config, groups)[0]) < 1e-4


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


def test_an_update_is_adamw_on_the_clipped_gradient():
    model = make_model()
    groups = batch(model)
    config = experiment(max_grad_norm=0.01, betas=(0.8, 0.9), weight_decay=0.5, passes=2)
    worker, _, updates = train(model, config, groups, lr=0.01)
    weights = torch.nn.Parameter(updates[0][0].clone())
    adam = torch.optim.AdamW([weights], lr=0.01, betas=(0.8, 0.9), weight_decay=0.5)
    for _, gradient in updates:
        weights.grad = gradient * 0.01 / gradient.norm()
        adam.step()
    assert torch.allclose(reference.flat(worker.optimizer.masters), weights, atol=1e-5)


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
    group = make_group([make_rollout([5, 6], reward, finish=Finish.LENGTH) for reward in (1, -1)])
    worker, metrics, _ = train(model, experiment(overlong=c.Overlong(filter=True)), [group])
    assert (metrics["train/updates"], metrics["train/skipped_updates"]) == (0, 1)
    assert metrics["train/loss"] is None
    assert reference.flat(worker.optimizer.masters).equal(reference.flat(model.parameters()))


def test_a_step_with_fewer_groups_than_updates_makes_one_for_each_group():
    model = make_model()
    _, metrics, _ = train(model, experiment(updates=8), batch(model)[:3])
    assert metrics["train/updates"] == 3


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


def test_bf16_compute_moves_the_weights_as_fp32_does_at_a_tiny_learning_rate():
    model = make_model().bfloat16().float()  # as a bf16 checkpoint loads
    groups, start = batch(model), reference.flat(model.parameters())
    moves = []
    for dtype in (torch.float32, torch.bfloat16):
        worker, _, _ = train(model, experiment(passes=20, pack_tokens=100), groups, 1e-6, dtype)
        assert worker.policy.packs_sequences
        assert worker.policy.model.dtype == dtype
        moves.append(reference.flat(worker.optimizer.masters) - start)
    assert moves[0].abs().median() > 1e-5
    assert 0.98 < moves[1].norm() / moves[0].norm() < 1.02
    assert torch.cosine_similarity(*moves, dim=0) > 0.95


@pytest.mark.parametrize("checkpointing", [False, True])
def test_activation_checkpointing_runs_each_layer_again_in_backward(checkpointing):
    model = make_model()
    groups, calls = batch(model), []
    worker = make_worker(model, experiment(activation_checkpointing=checkpointing))
    model.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    take_step(worker, experiment(), groups, 1e-3)
    assert len(calls) == 1 + checkpointing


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


def test_the_gpu_paths_boundaries_and_windows_fit_flash_attentions_contract(monkeypatch):
    monkeypatch.setattr(attention, "_has_flash", lambda *_: True)
    monkeypatch.setattr(attention, "varlen_attn", plain_varlen)
    model = make_model("qwen3_mixed_sliding")
    groups = batch(model)
    worker, _, [(_, gradient)] = train(model, experiment(), groups)
    assert worker.policy.packs_sequences
    assert (
        reference.relative_error(gradient, expected_gradient(model, experiment(), groups)[0]) < 1e-5
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1)])
@pytest.mark.parametrize("name", FAST)
def test_gradient_on_cuda_is_the_references(name, dtype, tolerance):
    model = make_model(name).cuda()
    groups = batch(model)
    expected, _ = expected_gradient(model, experiment(), groups)
    worker, _, [(_, gradient)] = train(model, experiment(pack_tokens=100), groups, dtype=dtype)
    assert worker.policy.packs_sequences
    assert reference.relative_error(gradient, expected) < tolerance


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

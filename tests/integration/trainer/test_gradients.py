"""The trainer's gradient against helpers/reference.py, on every architecture and path."""

import itertools

import numpy as np
import pytest
import reference
import torch
from tiny import ALL, FAST, PLAIN, make_group, make_model, make_rollout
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
from xdapo.model import attention
from xdapo.model.attention import Segments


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


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("name", ["qwen3_mixed_sliding", "qwen3_5_recurrent"])
def test_pack_tokens_bounds_the_keys_that_attention_holds(name, checkpointing, monkeypatch):
    model, rng = make_model(name), np.random.default_rng(0)
    rollouts = [make_rollout([10 + n, 5, 6], float(n % 3)) for n in range(16)]
    groups = [make_group(rollouts, prompt=rng.integers(1, 99, 30))]
    config = experiment(pack_tokens=64, activation_checkpointing=checkpointing)
    worker, gather, gathered = make_worker(model, config), Segments._gather, []

    def watched(segments, key, value):
        keys, values = gather(segments, key, value)
        gathered.append(torch.multiprocessing.reductions.StorageWeakRef(keys.untyped_storage()))
        assert len(keys) <= 2 * 64 and sum(not each.expired() for each in gathered) == 1
        return keys, values

    monkeypatch.setattr(Segments, "_gather", watched)
    assert take_step(worker, config, groups, 0.0)["train/packs"] == 1
    assert len(gathered) >= 8  # 16 * 32 keys, in forward and in backward
    monkeypatch.undo()
    _, _, [(_, gradient)] = train(model, config, groups)
    expected, _ = expected_gradient(make_model(name), config, groups)
    assert reference.relative_error(gradient, expected) < 1e-5

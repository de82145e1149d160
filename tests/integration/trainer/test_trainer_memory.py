"""What the trainer does to need less memory. None of it may change what is learnt."""

import numpy as np
import pytest
import reference
import torch
from tiny import make_group, make_model, make_rollout
from training import batch, expected_gradient, experiment, make_worker, take_step, train

from xdapo import config as c
from xdapo.errors import RunError
from xdapo.model.attention import Segments
from xdapo.trainer import moments
from xdapo.trainer.parallel_dims import ParallelDims

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def state(worker):
    kinds = worker.optimizer.tensors().values()
    return [reference.flat(tensors.values()).cpu() for tensors in kinds]


@DEVICES
def test_streamed_moments_give_the_same_updates(device, monkeypatch):
    monkeypatch.setattr(moments, "SLICE_ELEMENTS", 1000)  # slices end inside weights
    model = make_model().to(device)
    groups, loss = batch(model), c.PolicyLoss(critic=c.Critic(lr=0.02))
    streamed, kept = (
        train(model, experiment(loss, updates=2, passes=2, offload_optimizer=flag), groups)[0]
        for flag in (True, False)
    )
    assert all(moment.is_cpu for moment in streamed.optimizer.tensors()["exp_avg"].values())
    for ours, expected in zip(state(streamed), state(kept), strict=True):
        assert reference.relative_error(ours, expected) < 1e-4


def test_only_a_slice_of_offloaded_moments_is_on_the_device(monkeypatch):
    monkeypatch.setattr(moments, "SLICE_ELEMENTS", 8)
    stored = moments.Moments([torch.ones(3, 5), torch.ones(0, 2), torch.ones(6)], offload=True)
    for spans in stored.on_device():
        for span in spans:
            assert span.exp_avg.untyped_storage().nbytes() == 2 * 8 * 4
            span.exp_avg_sq.copy_(100 * span.weight_index + torch.arange(15)[span.elements])
    first, second = stored.by_weight()
    assert not reference.flat(first).any()
    assert reference.flat(second).tolist() == [*range(15), *range(200, 206)]


def test_a_checkpoint_does_not_depend_on_where_the_moments_are(tmp_path):
    model = make_model()
    saved, *_ = train(model, experiment(offload_optimizer=True), batch(model))
    restored = make_worker(model, experiment())
    restored.restore(tmp_path, saved.save(tmp_path, version=1)["trainer"])
    assert all(a.equal(b) and a.any() for a, b in zip(state(restored), state(saved), strict=True))


def test_the_cache_is_emptied_before_the_moments_are_made(monkeypatch):
    model, events = make_model(), []
    worker = make_worker(model, experiment())
    assert "_moments" not in vars(worker.optimizer)
    worker._ranks = ParallelDims(torch.device("cuda"))
    for name in ("reset_peak_memory_stats", "max_memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda _: 0)
    monkeypatch.setattr(
        torch.cuda, "empty_cache", lambda: events.append("_moments" in vars(worker.optimizer))
    )
    worker.policy.register_forward_hook(lambda *_: events.append(set(vars(worker.optimizer))))
    take_step(worker, experiment(), batch(model), 1e-3)
    before, at_first_pack, after = events
    assert not before and "_moments" in at_first_pack and after is True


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


def test_running_out_of_memory_names_the_settings():
    def fail(*_):
        raise torch.OutOfMemoryError("Tried to allocate 2.00 GiB")

    model = make_model()
    groups, worker = batch(model), make_worker(model, experiment())
    worker.policy.register_forward_hook(fail)
    with pytest.raises(RunError, match=r"(?s)trainer\.pack_tokens.*2\.00 GiB"):
        take_step(worker, experiment(), groups, 1e-3)

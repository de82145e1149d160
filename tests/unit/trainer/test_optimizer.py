"""AdamW on master weights, its learning rates, and offload, which must not change an update."""

import copy

import pytest
import reference
import torch
from loss_cases import LOSSES
from tiny import make_model
from training import batch, experiment, make_worker, take_step, train

from xdapo import config as c
from xdapo.trainer import moments
from xdapo.trainer.optimizer import learning_rate

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def state(worker):
    kinds = worker.optimizer.tensors().values()
    return [reference.flat(tensors.values()).cpu() for tensors in kinds]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [1, 1, 1, 1]),
        ({"warmup": 3}, [1 / 3, 2 / 3, 1, 1]),
        ({"warmup": 0.5, "lr_schedule": "linear"}, [0.5, 1, 1, 0.5]),
        ({"lr_schedule": "cosine"}, [1, 0.853553, 0.5, 0.146447]),
    ],
)
def test_learning_rate_schedules(options, expected):
    config = c.Trainer(lr=1.0, **options)
    assert [learning_rate(config, step, 4) for step in range(4)] == pytest.approx(
        expected, abs=1e-6
    )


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


def test_the_value_head_has_a_learning_rate_of_its_own():
    start = make_model()
    config = experiment(LOSSES["critic"], lr=1e-3, weight_decay=0)
    worker, _, [(before, _)] = train(start, config, batch(start), lr=5e-4)  # half, as in warm-up
    moves = (reference.flat(worker.optimizer.masters) - before).abs()
    assert (moves[:-33].max(), moves[-33:].max()) == pytest.approx((5e-4, 0.015), rel=1e-2)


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
    restored.restore(tmp_path, saved.save(tmp_path, version=1).result()["trainer"])
    assert all(a.equal(b) and a.any() for a, b in zip(state(restored), state(saved), strict=True))

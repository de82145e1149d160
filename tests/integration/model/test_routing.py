"""Routing replay: the engine's record of experts, and the trainer's use of it."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import reference
from experts import add_routes, own_routes, with_shifted_routers
from generation import TOKENIZER, mixed_requests, run
from project import lines, train
from tiny import MOE, make_group, make_model, make_rollout, one_update, save_model
from training import batch, experiment, make_worker, take_step
from training import train as take_one_step

from xdapo import config as c
from xdapo.engine.embedded.backend import choose_model_runner
from xdapo.engine.embedded.model_runner import FallbackRunner
from xdapo.engine.embedded.scheduler import EmbeddedScheduler
from xdapo.errors import InputError
from xdapo.model.layout import lay_out
from xdapo.model.routing import RouteForcer, expert_blocks
from xdapo.trainer.packing import fill_packs
from xdapo.trainer.worker import TrainWorker


@pytest.mark.parametrize(("name", "plain"), [*((name, False) for name in MOE), ("qwen3_moe", True)])
def test_the_engine_returns_the_experts_of_every_token_that_it_read(name, plain):
    model, pristine = make_model(name), make_model(name)
    runner = (
        FallbackRunner(model, 9, True)
        if plain
        else choose_model_runner(model, c.Embedded(max_requests=9), 128, True)
    )
    requests = [
        replace(r, routes_from=len(r.prompt) + len(r.response) - 1 if len(r.response) else 0)
        for r in mixed_requests()
    ]
    for job in run(EmbeddedScheduler(runner, TOKENIZER.decode), requests, every=2):
        read = [*job.request.prompt.tolist(), *job.request.response.tolist(), *job.ids[:-1]]
        expected = own_routes(pristine, read)[job.request.routes_from :]
        assert np.array_equal(np.sort(job.generation(0).routes), np.sort(expected))


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("normalises", [False, True])
def test_the_gradient_is_that_of_the_given_experts_and_reaches_the_router(
    checkpointing, normalises
):
    start = make_model("qwen3_moe", norm_topk_prob=normalises)
    groups, shifted = batch(start), with_shifted_routers(start)
    add_routes(groups, shifted)
    config = experiment(
        routing_replay=True, activation_checkpointing=checkpointing, updates=2, pack_tokens=100
    )
    worker, metrics, updates = take_one_step(start, config, groups, lr=0.01)
    reference.check_updates(shifted, groups, config, updates, metrics)
    names, sizes = zip(*((n, p.numel()) for n, p in start.named_parameters()), strict=True)
    gradients = dict(zip(names, updates[0][1].split(sizes), strict=True))
    assert gradients["model.layers.0.mlp.gate.weight"].norm() > 1e-3
    assert worker.policy._forcer.routes is None  # or the engine would be forced next


@pytest.mark.parametrize("name", MOE)
def test_every_pass_uses_exactly_the_given_experts_even_where_siblings_differ(name):
    model, rng = make_model(name), np.random.default_rng(0)
    rollouts = [make_rollout([7, 8, 9], reward) for reward in (1.0, 0.0, -2.0)]
    shape = (5, len(expert_blocks(model)), 4)
    routes = rng.random((2, *shape)).argsort()[..., :2].astype(np.uint8)
    for rollout, own in zip(rollouts, routes[[0, 0, 1]], strict=True):
        rollout.routes = own
    groups, config = [make_group(rollouts)], experiment(routing_replay=True)
    [pack] = fill_packs(one_update(groups).samples, 100)
    layout = lay_out([s.inputs for s in pack.samples], [s.rollout.routes for s in pack.samples])
    assert (pack.tokens, len(layout.ids)) == (12, 10)
    for sample, path in zip(pack.samples, layout.paths, strict=True):
        assert np.array_equal(layout.routes[path], sample.rollout.routes)

    worker, seen = make_worker(model, config), []
    for index, block in enumerate(expert_blocks(model).values()):
        block.experts.register_forward_pre_hook(
            lambda _, given, n=index: seen.append((n, given[1]))
        )
    take_step(worker, config, groups, 1e-3)
    assert len(seen) == 2 * shape[1]  # forward, and again in backward
    assert all(np.array_equal(chosen, layout.routes[:, index]) for index, chosen in seen)


def test_a_router_that_cannot_be_steered_is_refused():
    with pytest.raises(InputError, match="cannot steer"):
        RouteForcer(with_shifted_routers(make_model("qwen3_moe"))).check()


def test_routes_outlive_interruptions_and_the_journal(project, monkeypatch):
    trained, own_step = [], TrainWorker.step

    def step(worker, microbatches, lr):
        samples = [s for packs in microbatches for pack in packs or () for s in pack.samples]
        assert all(len(s.rollout.routes) == len(s.inputs) for s in samples)
        trained.append([s.rollout.routes.tolist() for s in samples])
        return own_step(worker, microbatches, lr)

    monkeypatch.setattr(TrainWorker, "step", step)
    model = save_model("moe", "qwen3_moe")
    options = [f"model.path={model}", "trainer.routing_replay=true", "evaluator=none"]
    options += ["checkpoint.every=2", "engine.max_requests=12"]
    assert train(*options, "steps=5") == 0
    rows = lines("metrics.jsonl")
    assert sum(row["rollout/resumed"] for row in rows) > 0
    assert rows[0]["mismatch/abs_mean"] < 1e-4
    shutil.rmtree("runs/tiny/checkpoints/step-5")
    assert train(*options, "steps=6") == 0
    assert len(trained) == 7 and trained[5] == trained[4]

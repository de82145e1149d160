"""Real ranks and engines on Ray, made to fail. One start-up serves several faults in a row."""

import asyncio
import os
import signal
import subprocess
import sys
import time
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

import pytest
from generation import request

from xdapo.cluster.connection import connect
from xdapo.cluster.weight_transfer.channel import Channel
from xdapo.config.loading import load_experiment
from xdapo.errors import InputError, RunError, TrainerLostError
from xdapo.orchestrator.setup import prepare
from xdapo.resources.placement import Placement
from xdapo.trainer.packing import Pack

pytestmark = pytest.mark.usefixtures("project")


@pytest.fixture(scope="module")
def head():
    """A cluster to join, with GPUs that exist only in Ray's books."""
    options = ["--head", "--num-cpus=2", "--num-gpus=4"]
    with subprocess.Popen(
        [sys.executable, "-m", "xdapo.cluster.node", *options],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "4,5,6,7"},
    ) as node:
        yield node.stdout.readline().strip()


@pytest.fixture(autouse=True)
def joined(head, project, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", head)
    with connect(on_gpu=False):
        yield


@asynccontextmanager
async def started(*overrides):
    from xdapo.cluster.runtime import RayRuntime

    apart = ["resources.workers_per_node=2", "schedule=disaggregated", "resources.bucket_mb=0.01"]
    spec, _ = prepare(load_experiment(Path("tiny.py"), [*apart, *overrides]))
    runtime = RayRuntime(spec, Path("logs"))
    try:
        async with asyncio.timeout(240):
            await runtime.start()
            yield runtime
    finally:
        await runtime.stop_engines()
        await runtime.close()


async def inside_engine(runtime, function):
    await runtime.engine.replicas[0].actor.call("__ray_call__", function)


async def generate(runtime, **options):
    """As an agent loop does: a request that comes back unfinished is made again."""
    while not (generation := await runtime.engine.generate(request(**options))).finish:
        assert len(generation.ids) == 0
    return generation


async def test_an_engine_is_interrupted_checked_and_replaced_until_it_fails_too_often():
    def hold_the_fourth_step(actor):
        step, pauses = actor.backend.scheduler.step, iter([0, 0, 0, 3])
        actor.backend.scheduler.step = lambda jobs: time.sleep(next(pauses, 0)) or step(jobs)

    def lose_the_last_tensor(actor):
        def load(source, own=actor.backend.load):
            del actor.backend.load
            actor.backend._model.lm_head.weight.data += 1
            return own(lambda *place: list(source(*place))[:-1])

        actor.backend.load = load

    def swap_two_tensors(actor):
        def load(source, own=actor.backend.load):
            del actor.backend.load
            weights = dict(source(0, actor.backend._model.device))
            gate, up = (f"model.layers.0.mlp.{name}_proj.weight" for name in ("gate", "up"))
            return own(lambda *_: (weights | {gate: weights[up], up: weights[gate]}).items())

        actor.backend.load = load

    def misreport_the_next_response(actor):
        def step(jobs, own=actor.backend.scheduler.step):
            if finished := own(jobs):
                del actor.backend.scheduler.step
                finished[0].logprobs[0] -= 28
            return finished

        actor.backend.scheduler.step = step

    def compute_with_another_head(actor):
        actor.backend._model.lm_head.register_forward_hook(lambda _, __, logits: 1.5 * logits)

    def in_the_next_broadcast(number):
        def arm(_):
            Channel.broadcast = lambda *_: os.kill(os.getpid(), number)

        return arm

    async with started("engine.stall_s=5") as runtime:
        before = await generate(runtime, seed=1)

        await inside_engine(runtime, hold_the_fourth_step)
        running = asyncio.create_task(runtime.engine.generate(request(seed=1)))
        await asyncio.sleep(1.5)
        await runtime.engine.interrupt()
        first = await running
        rest = await generate(runtime, seed=1, response=first.ids)
        assert (first.finish, [*first.ids, *rest.ids]) == (None, before.ids.tolist())
        assert len(first.ids) > 0

        await inside_engine(runtime, lose_the_last_tensor)
        with pytest.raises(RunError, match=r"engine 0's lm_head\.weight differs from the trainer"):
            await runtime.sync_weights(0)
        await inside_engine(runtime, swap_two_tensors)
        with pytest.raises(RunError, match=r"layers\.0\.mlp\.gate_proj\.weight differs"):
            await runtime.sync_weights(0)
        assert (await runtime.sync_weights(0))["mismatch/load_abs_mean"] < 1e-4

        await inside_engine(runtime, misreport_the_next_response)  # which is 4 of 28 tokens
        gap = (await runtime.sync_weights(0))["mismatch/load_abs_mean"]
        assert gap == pytest.approx(1, abs=1e-3)

        await inside_engine(runtime, compute_with_another_head)
        with pytest.raises(RunError, match="engine 0's log-probs differ from the trainer's"):
            await runtime.sync_weights(0)

        await inside_engine(runtime, in_the_next_broadcast(signal.SIGSTOP))
        async with runtime.training():  # the trainer must not wait for it for ever
            assert (await runtime.sync_weights(1))["mismatch/load_abs_mean"] is None
        after = await generate(runtime, seed=1)
        assert (after.version, after.ids.tolist()) == (1, before.ids.tolist())

        await inside_engine(
            runtime, lambda actor: setattr(actor.backend.scheduler, "step", lambda _: 1 / 0)
        )
        waiting = asyncio.create_task(generate(runtime, seed=1))
        broken = runtime.engine.replicas[0]
        assert "failed with ZeroDivisionError" in str(await broken.failure)
        assert (await waiting).ids.tolist() == before.ids.tolist()

        await inside_engine(runtime, in_the_next_broadcast(signal.SIGKILL))
        assert (await runtime.sync_weights(1))["engine/restarts"] == 2
        assert "failed 3 times; first: engine 0 did not take its weights" in str(
            await runtime.wait_for_failure()
        )

        def hang(actor):
            actor._setup = replace(actor._setup, store=replace(actor._setup.store, timeout_s=1))
            actor.worker.logprobs = lambda _: time.sleep(99)

        await runtime.trainer.ranks[0].call("__ray_call__", hang)
        with pytest.raises(TrainerLostError, match="rank 0 failed with StallError: no progress"):
            await runtime.trainer.logprobs(Pack())
        assert "trainer_actor.py" in Path("logs/rank-0.log").read_text()


async def test_two_jobs_get_their_own_gpus_and_a_third_is_told_what_is_missing(monkeypatch):
    from xdapo.cluster import reservation

    class Reporter:
        def visible(self):
            return os.environ["CUDA_VISIBLE_DEVICES"]

    two = Placement(nodes=1, per_node=2, trainers=2, engines=[range(1), range(1, 2)], on_ray=True)
    jobs = [await reservation.reserve(two, True, 30, []) for _ in range(2)]
    assert sorted(gpu for job in jobs for gpu in job.nodes[0].gpus) == ["4", "5", "6", "7"]
    assert await jobs[1].start(Reporter, 1, [1]).visible.remote() == jobs[1].nodes[0].gpus[1]

    monkeypatch.setattr(reservation, "_GRACE_S", 1)
    with pytest.raises(InputError, match=r"1 nodes with 2 GPUs each, .* \[4\], of which 0 in all"):
        await reservation.reserve(two, True, 0, [])


async def test_a_node_that_cannot_see_the_run_folder_is_named():
    from xdapo.cluster.reservation import reserve

    with pytest.raises(InputError, match=r"127\.0\.0\.1 cannot see /absent"):
        await reserve(Placement(1, 1, 1, [range(1)], True), False, 30, [Path("/absent")])

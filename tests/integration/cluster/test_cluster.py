"""Whole runs on real Ray, as a user starts them."""

import os
import signal
import socket
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import reference
from launcher import LAUNCH, actor, actor_logs, checked_steps, launch, outside_addresses, traced
from paths import ROOT
from project import CONFIG, lines, train
from safetensors.torch import load_file
from tiny import save_model, save_teacher
from transformers import AutoModelForCausalLM

from xdapo.cli import run_command

pytestmark = pytest.mark.usefixtures("project")

SCRIPTS = ROOT / "launch"
TWO = "resources.workers_per_node=2"
ENDLESS = [TWO, "schedule=disaggregated", "steps=100000", "evaluator=none", "filter=none"]


def exported(folder):
    return reference.flat(AutoModelForCausalLM.from_pretrained(folder).parameters())


@contextmanager
def two_nodes(*overrides):
    """The head's launcher and the other node's, two steps into a run."""
    with socket.create_server(("127.0.0.2", 0)) as free:
        head = f"127.0.0.2:{free.getsockname()[1]}"
    command = [SCRIPTS / "multinode.sh", "tiny.py", *overrides]
    shared = {"HEAD": head, "WORLD_SIZE": "2", "PYTHON": sys.executable}
    with (
        launch(command, NODE_RANK="1", **shared) as other,
        launch(command, NODE_RANK="0", **shared) as run,
    ):
        run.wait_for("step 2/")
        other.family.update(psutil.Process(other.process.pid).children(recursive=True))
        yield run, other


def test_two_ranks_train_as_one_process_does_and_stay_on_loopback(monkeypatch):
    repeatable = ["schedule=synchronous", "filter=none", "trainer.lr=1e-2"]
    assert train("work_dir=alone", *repeatable) == 0
    command = [*LAUNCH, TWO, "resources.bucket_mb=0.01", *repeatable]
    monkeypatch.delenv("RAY_AUTH_TOKEN")
    with launch(traced(command)) as run:
        run.wait_for("step 1/")
        run.check_listens_on_loopback_alone()
        assert run.finish() == 0, run.output + actor_logs()
        assert len(run.family) > 6
        assert run.survivors() == []
    assert outside_addresses() == set()

    steps = checked_steps()
    for ours, alone in zip(steps, lines("metrics.jsonl", "alone")[1:], strict=True):
        for key in ("train/grad_norm", "train/entropy", "tokens/trained", "rollout/accuracy"):
            assert ours[key] == pytest.approx(alone[key], rel=1e-3)
        assert ours["time/overlap_s"] == 0
    assert (
        reference.relative_error(exported("runs/tiny/hf/final"), exported("alone/hf/final")) < 1e-3
    )
    assert run_command(["export", "runs/tiny/checkpoints/step-3", "out"]) == 0
    assert exported("out").equal(exported("runs/tiny/hf/final"))


@pytest.mark.cluster
def test_a_run_moves_from_one_process_to_two_ranks_and_back_and_outlives_a_kill():
    repeatable = ["schedule=synchronous", "trainer.lr=5e-4", "evaluator=none"]
    assert train("steps=2", *repeatable) == 0
    endless = [*LAUNCH, TWO, "steps=100000", "checkpoint.every=4", *repeatable]
    with launch(endless) as run:
        run.wait_for("step 6/")
        while not Path("runs/tiny/checkpoints/step-4").exists():
            time.sleep(0.01)
        run.process.kill()
        assert run.survivors(within_s=30) == []
    os.truncate("runs/tiny/checkpoints/step-4/exp_avg-00001.safetensors", 100)
    with launch([*endless, "trainer.sequence_parallel=2", "checkpoint.every=none"]) as run:
        run.wait_for("step-4 is damaged: exp_avg-00001.safetensors has changed")
        run.wait_for("replayed step 3")
        run.wait_for("replayed step 6")
        run.wait_for("/100000")
        run.process.terminate()
        assert run.finish() == 75
    last = f"steps={checked_steps(first=3)[-1]['step'] + 2}"
    assert train(last, *repeatable) == 0
    assert train(last, "work_dir=unbroken", *repeatable) == 0
    ours, theirs = (lines("metrics.jsonl", folder) for folder in ("runs/tiny", "unbroken"))
    assert [row["tokens/trained"] for row in ours] == [row["tokens/trained"] for row in theirs]
    expected = exported("unbroken/hf/final")
    moved = (expected - exported(os.environ["MODEL_PATH"])).norm()
    assert (exported("runs/tiny/hf/final") - expected).norm() < 0.01 * moved


@pytest.mark.cluster
@pytest.mark.skipif(sys.platform != "linux", reason="Ray has no clusters on macOS")
def test_two_nodes_overlap_generation_with_training_and_outlive_a_killed_engine():
    overrides = ["schedule=disaggregated", "steps=12", "resources.bucket_mb=0.02"]
    with two_nodes(*overrides) as (run, other):
        engine, engine_node = actor("engine-0")
        assert engine_node != actor("rank-0")[1]
        engine.kill()
        run.wait_for("engine 0 died")
        assert run.finish() == 0, run.output + actor_logs()
        assert other.finish() == 0
        assert other.family and run.survivors() + other.survivors() == []
    steps = checked_steps()
    assert [row["train/groups"] for row in steps] == [4] * 12
    assert steps[-1]["engine/restarts"] == 1
    assert sum(row["time/overlap_s"] for row in steps) > 0
    assert max(row["staleness/max"] for row in steps) == 1
    assert max(row["mismatch/abs_mean"] for row in steps) > 1e-2  # so a skipped load would show


@pytest.mark.cluster
@pytest.mark.skipif(sys.platform != "linux", reason="Ray has no clusters on macOS")
def test_a_lost_engine_node_ends_the_run_with_its_weights_saved():
    with two_nodes(*ENDLESS[1:]) as (run, other):
        raylet = actor("engine-0")[0].parent()
        assert raylet in other.family
        raylet.kill()
        assert run.finish() == 1
        assert "an engine's node has left the cluster" in run.output.splitlines()[-1]
        other.finish()
        assert run.survivors() + other.survivors(within_s=10) == []
    assert exported("runs/tiny/hf/stopped").isfinite().all()


@pytest.mark.cluster
def test_two_jobs_share_a_machine_one_stopped_by_ctrl_c_and_one_by_a_dead_rank():
    with launch([*LAUNCH, *ENDLESS]) as first, launch([*LAUNCH, *ENDLESS, "work_dir=b"]) as second:
        first.wait_for("step 2/")
        second.wait_for("step 2/")
        actor("rank-0", "b")[0].kill()
        assert second.finish() == 1
        assert "xdapo: rank 0 died" in second.output.splitlines()[-1]
        os.killpg(first.process.pid, signal.SIGINT)
        assert first.finish() == 75
        assert first.survivors() + second.survivors() == []
    assert "Traceback" not in first.output + second.output
    assert exported("runs/tiny/hf/stopped").isfinite().all()
    for folder in ("runs/tiny", "b"):
        last = lines("metrics.jsonl", folder)[-1]["step"] + 3
        overrides = [f"work_dir={folder}", f"steps={last}", "schedule=colocated", *ENDLESS[3:]]
        assert train(*overrides, "--accept-changes") == 0
        assert [row["step"] for row in lines("metrics.jsonl", folder)] == [*range(1, last + 1)]


@pytest.mark.parametrize(
    ("address", "cause"), [("127.0.0.1:{}", "nothing answers"), ("ray://127.0.0.1:{}", "HOST:PORT")]
)
def test_a_bad_ray_address_exits_with_2(address, cause, monkeypatch, capsys):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # held, but not listening
        monkeypatch.setenv("RAY_ADDRESS", address.format(ours.getsockname()[1]))
        assert train(TWO) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.gpu(2)
@pytest.mark.parametrize("schedule", ["colocated", "disaggregated"])
def test_weights_reach_the_engines_by_cuda_ipc_and_by_nccl(schedule):
    overrides = [TWO, "resources.device=cuda", "resources.bucket_mb=0.01", f"schedule={schedule}"]
    with launch([*LAUNCH, *overrides]) as run:
        assert run.finish() == 0, run.output + actor_logs()
    assert len(checked_steps(tolerance=0.1)) == 3


OWN_LOSS = """
import beside

def halved(new, old, advantages):
    return -advantages * new * beside.half()

experiment = experiment.replace(loss=c.PolicyLoss(type=halved, kl_coef=0.1, critic=c.Critic()))
"""


def test_two_ranks_train_adapters_with_replay_and_a_users_loss_as_one_process_does():
    Path("beside.py").write_text("def half():\n    return 0.5\n")
    Path("tiny.py").write_text(CONFIG + OWN_LOSS)
    options = [f"model.path={save_model('moe', 'qwen3_moe')}", "trainer.routing_replay=true"]
    options += ["model.lora.export=adapter", "schedule=synchronous", "filter=none"]
    options += ["trainer.lr=1e-2", "evaluator=none"]
    assert train(*options, "work_dir=alone") == 0
    assert train(*options, "steps=1") == 0
    with launch([*LAUNCH, TWO, *options]) as run:  # it resumes on another number of ranks
        assert run.finish() == 0, run.output + actor_logs()
    for ours, alone in zip(
        checked_steps(first=2), lines("metrics.jsonl", "alone")[1:], strict=True
    ):
        for key in ("train/grad_norm", "train/kl", "train/value_loss"):
            assert ours[key] == pytest.approx(alone[key], rel=1e-2)
    ours, alone = (
        load_file(f"{f}/hf/final/adapter_model.safetensors") for f in ("runs/tiny", "alone")
    )
    assert reference.relative_error(*(reference.flat(w.values()) for w in (ours, alone))) < 1e-2


@pytest.mark.cluster
def test_two_ranks_distil_what_one_process_does():
    options = [f"teacher.path={save_teacher('teacher')}", "judger=none", "overlong=none"]
    options += ["schedule=synchronous", "evaluator=none", "steps=2", "trainer.lr=5e-4"]
    options.append("model.config_overrides.tie_word_embeddings=true")  # loading unties it again
    assert train(*options, "work_dir=alone") == 0
    with launch([*LAUNCH, TWO, *options]) as run:
        assert run.finish() == 0, run.output + actor_logs()
    for ours, alone in zip(lines("metrics.jsonl"), lines("metrics.jsonl", "alone"), strict=True):
        for key in ("train/grad_norm", "train/teacher_kl"):
            assert ours[key] == pytest.approx(alone[key], rel=1e-3)

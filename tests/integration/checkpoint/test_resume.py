"""Resuming, extending and forking a run, and what a damaged folder or a full disk costs."""

import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from project import CONFIG, FATES, judge_with, lines, train, weights
from tiny import save_model

from xdapo.checkpoint import checkpoints, frames
from xdapo.checkpoint.fingerprint import as_json
from xdapo.checkpoint.folder import RunFolder
from xdapo.config.loading import load_experiment
from xdapo.engine.serving import ServingEngine
from xdapo.errors import RunError
from xdapo.judge.scorer import Scorer
from xdapo.orchestrator.checkpoint_manager import CheckpointManager
from xdapo.orchestrator.loop import Orchestrator
from xdapo.trainer import checkpoint_io
from xdapo.trainer.optimizer import MasterOptimizer
from xdapo.utils import disk

pytestmark = pytest.mark.usefixtures("project")

RUN = Path("runs/tiny")
# Repeatable, and quick.
SYNC = ["schedule=synchronous", "evaluator=none", "trainer.lr=5e-4", "sampler.prompts=2"]


def go(*overrides):
    return train(*SYNC, *overrides)


def crash_after(step, *overrides):
    """As if killed there: nothing more is saved."""

    async def finish_step(run, *arguments, own=Orchestrator._finish_step):
        await own(run, *arguments)
        if run.step == step:
            await run._checkpoints.wait()
            raise RunError("crash")

    async def nothing(*_, **__):
        pass

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Orchestrator, "_finish_step", finish_step)
        patch.setattr(Orchestrator, "_save_on_stop", nothing)
        assert go("steps=99", *overrides) == 1


def steps(folder=RUN):
    return [row["step"] for row in lines("metrics.jsonl", folder)]


def kept(folder=RUN):
    return checkpoints.checkpoint_steps(Path(folder))


def contents(folder=RUN):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def damage(path, place=0.5):
    data = bytearray(path.read_bytes())
    data[int(len(data) * place)] ^= 1
    path.write_bytes(data)


UNBROKEN = {}  # by overrides


def check_is_as_if_unbroken(*overrides):
    """Nearly: requests that are made again run in other batches, which round differently."""
    if overrides not in UNBROKEN:
        assert go(*overrides, "work_dir=unbroken") == 0
        UNBROKEN[overrides] = weights("unbroken/hf/final"), lines("metrics.jsonl", "unbroken")
    expected, rows = UNBROKEN[overrides]
    moved = (expected - weights(os.environ["MODEL_PATH"])).norm()
    assert (weights(RUN / "hf/final") - expected).norm() < 1e-3 * moved
    for key in ("step", "train/lr", "train/grad_norm", "tokens/trained", "tokens/filtered"):
        ours = [row[key] for row in lines("metrics.jsonl")]
        assert ours == pytest.approx([row[key] for row in rows], rel=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_more_steps_extend_a_finished_run_and_the_same_command_changes_nothing(dtype, capsys):
    options = [f"model.dtype={dtype}", "trainer.warmup=3"]
    assert go("steps=2", *options) == 0
    before, model = contents(), weights(RUN / "hf/final")
    assert go("steps=2", *options) == 0
    assert "the run finished at step 2" in capsys.readouterr().err
    assert go("steps=1", *options) == 2
    assert contents() == before
    assert go("steps=4", *options) == 0
    assert "changed: steps: 2 -> 4" in capsys.readouterr().err
    assert weights(RUN / "hf/step-2").equal(model)
    check_is_as_if_unbroken("steps=4", *options)


def test_a_replay_generates_and_judges_nothing(monkeypatch, capsys):
    crash_after(5, "checkpoint.every=2", "checkpoint.keep_last=1")
    shutil.rmtree(RUN / "samples")
    (RUN / "metrics.jsonl").write_text(
        "".join((RUN / "metrics.jsonl").open().readlines()[:4]) + "{"
    )
    with monkeypatch.context() as patch:
        patch.delattr(ServingEngine, "generate")
        patch.delattr(Scorer, "_score")
        assert go("steps=5") == 0
    assert "replaying 1 steps" in capsys.readouterr().err
    assert len([sample for sample in lines("samples/*") if sample["fate"] == "trained"]) == 12
    check_is_as_if_unbroken("steps=5")


@pytest.mark.parametrize("step", [2, 3])  # an epoch is three steps
def test_the_order_and_the_learning_rate_go_on_within_an_epoch_and_at_its_end(step):
    Path("data.jsonl").write_text("\n".join(Path("data.jsonl").read_text().splitlines()[:6]))
    options = ["epochs=2", "steps=none", "filter=none", "trainer.lr_schedule=cosine"]
    crash_after(step, *options, "checkpoint.every=1")
    assert go(*options) == 0
    assert steps() == [1, 2, 3, 4, 5, 6]
    check_is_as_if_unbroken(*options)
    assert go(*options, "epochs=3") == 0
    assert steps()[-1] == 9
    assert go(*options, "epochs=1") == 2
    assert (RUN / "hf/final").exists()


def test_partial_rollouts_go_on_from_a_checkpoint_within_their_staleness(monkeypatch):
    options = ["schedule=colocated", "schedule.oversample=3", "engine.max_requests=18"]
    assert train("steps=1", *options) == 0
    shutil.rmtree(RUN / "journal")
    groups = checkpoints.open_checkpoint(RUN / "checkpoints/step-1").groups
    unfinished = {
        r["seed"]: len(r["ids"]) // 4 for g in groups for r in g["rollouts"] if not r["finish"]
    }
    assert any(unfinished.values())
    asked, own = {}, ServingEngine.generate
    monkeypatch.setattr(
        ServingEngine,
        "generate",
        lambda engine, r: (asked.setdefault(r.seed, len(r.response)), own(engine, r))[1],
    )
    assert train("steps=3", *options) == 0
    assert {seed: asked[seed] for seed in unfinished} == unfinished
    rows = lines("metrics.jsonl")[1:]
    assert max(row["staleness/max"] for row in rows) == 1
    assert max(row["mismatch/fresh_abs_mean"] or 0 for row in rows) < 1e-4


def test_a_stop_between_two_updates_checkpoints_nothing_of_that_step(monkeypatch):
    def step(optimizer, lr, own=MasterOptimizer.step):
        if optimizer.updates == 5:
            raise RunError("stop")
        return own(optimizer, lr)

    with monkeypatch.context() as patch:
        patch.setattr(MasterOptimizer, "step", step)
        assert go("steps=3") == 1
    assert (kept(), steps()) == ([], [1, 2])
    with monkeypatch.context() as patch:
        patch.delattr(ServingEngine, "generate")  # the third step's batch is in the journal
        assert go("steps=3") == 0
    check_is_as_if_unbroken("steps=3")


def test_the_last_the_best_and_every_nth_are_kept_with_the_journal_that_they_need():
    keeping = ["checkpoint.every=1", "checkpoint.keep_every=3", "evaluator.every=1"]
    assert train("steps=8", "sampler.prompts=2", "data.holdout=8", *keeping) == 0
    scores = [row["eval/accuracy"] for row in lines("metrics.jsonl")[1:]]
    assert kept() == sorted({3, 6, 7, 8, 1 + scores.index(max(scores))})
    assert sorted(path.stem for path in RUN.glob("journal/*")) == ["step-000008", "step-000009"]


def test_a_best_evaluation_gets_a_checkpoint_that_outlives_worse_ones(monkeypatch):
    scores = {1: 0.2, 2: 0.7, 3: 0.7, 4: 0.1, 5: 0.3}
    monkeypatch.setattr("xdapo.orchestrator.hooks.eval_scores", lambda rows: scores)
    options = ["checkpoint.every=none", "checkpoint.keep_last=1", "evaluator.every=1"]
    assert train("steps=5", "sampler.prompts=2", "data.holdout=2", *options) == 0
    assert kept() == [2, 5]


@pytest.mark.parametrize(
    "harm",
    [
        lambda path: damage(path / "weights-00000.safetensors"),
        lambda path: damage(path / "state.msgpack"),
        lambda path: (path / "exp_avg_sq-00000.safetensors").unlink(),
        lambda path: os.truncate(path / "state.msgpack", 0),
    ],
)
def test_a_damaged_checkpoint_is_set_aside_and_costs_no_step(harm, capsys):
    crash_after(5, "checkpoint.every=2")
    rows = lines("metrics.jsonl")
    harm(RUN / "checkpoints/step-4")
    assert go("steps=6") == 0
    assert "checkpoints/step-4 is damaged" in capsys.readouterr().err
    assert (RUN / "abandoned/1/checkpoints/step-4").is_dir()
    assert lines("metrics.jsonl")[:5] == rows
    check_is_as_if_unbroken("steps=6")


def test_the_journal_reads_up_to_any_cut_and_stops_at_any_changed_byte():
    records = [{"n": n, "text": "\ud800" * n} for n in range(3)]
    path, parts = Path("page"), [frames.frame(record) for record in records]
    whole = b"".join(parts)
    for place in range(len(whole)):
        count = sum(len(b"".join(parts[: n + 1])) <= place for n in range(3))
        flipped = whole[:place] + bytes([whole[place] ^ 0x80]) + whole[place + 1 :]
        for data in (whole[:place], whole[:place].ljust(len(whole), b"\xff"), flipped):
            path.write_bytes(data)
            assert [record for record, _ in frames.read_frames(path)] == records[:count]
    path.write_bytes(whole + bytes(100))  # as a power cut can leave it
    assert len(list(frames.read_frames(path))) == 3


@pytest.mark.parametrize("is_tail", [True, False])
def test_a_torn_or_damaged_journal_loses_nothing_older(is_tail, capsys):
    crash_after(3, "checkpoint.export_every=1")
    rows = lines("metrics.jsonl")
    if is_tail:  # torn within the third step's last record, so that step never reported
        (RUN / "journal/step-000004.msgpack").unlink()
        page = RUN / "journal/step-000003.msgpack"
        os.truncate(page, page.stat().st_size - 5)
    else:
        damage(RUN / "journal/step-000002.msgpack")
    assert go("steps=4") == 0
    back_to = 2 if is_tail else 1
    assert f"goes back from step 3 to step {back_to}" in capsys.readouterr().err
    assert lines("metrics.jsonl")[:back_to] == rows[:back_to]
    assert lines("abandoned/1/metrics.jsonl") == rows
    assert (RUN / "abandoned/1/hf/step-3").exists()
    check_is_as_if_unbroken("steps=4")


def test_without_the_journal_a_resume_goes_back_only_when_told_to(capsys):
    crash_after(3, "checkpoint.every=2")
    shutil.rmtree(RUN / "journal")
    before = contents()
    assert go("steps=4") == 2
    assert "--no-replay" in capsys.readouterr().err
    assert contents() == before
    assert go("steps=4", "--no-replay") == 0
    check_is_as_if_unbroken("steps=4")


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (checkpoint_io, "save_shard"),
        (checkpoints, "write_atomically"),
        (disk, "fsync"),
        (Path, "rename"),
        (CheckpointManager, "_prune"),
    ],
)
def test_a_save_that_fails_at_any_stage_leaves_the_one_kept_checkpoint(owner, name, monkeypatch):
    def fail(*arguments, own=getattr(owner, name)):  # noqa: B008
        if owner is CheckpointManager or any("checkpoints/.step-" in str(a) for a in arguments):
            with disk.explain_write_errors(RUN):
                raise OSError(errno.ENOSPC, "No space left on device")
        return own(*arguments)

    options = ["checkpoint.every=2", "checkpoint.keep_last=1"]
    crash_after(2, *options)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, fail)
        assert go("steps=5", *options) == 1
    assert kept()[:2] == ([2, 4] if owner is CheckpointManager else [2])
    assert not list(RUN.rglob("*.partial"))
    assert go("steps=6", *options) == 0
    assert kept() == [6]
    check_is_as_if_unbroken("steps=6")


def test_a_disk_that_really_fills_up_ends_the_run_with_that_cause_and_loses_nothing():
    """On a tiny file system, which grows after each failure."""
    script = """
import subprocess, sys
from xdapo.cli import run_command
subprocess.run("mount -t tmpfs -o size=12k none runs".split(), check=True)
for size in (24, 40, 60, 200, 560, 620, 1100, 1300, 9999):
    print(run_command(["train", "tiny.py", *sys.argv[1:]]))
    subprocess.run(f"mount -o remount,size={size}k runs".split(), check=True)
print(run_command(["train", "tiny.py", *sys.argv[1:]]))
subprocess.run("cp -r runs/tiny copy".split(), check=True)
"""
    Path("runs").mkdir()
    if not shutil.which("unshare") or subprocess.call(
        ["unshare", "-rm", "mount", "-t", "tmpfs", "none", "runs"]
    ):
        pytest.skip("needs to mount a file system in a namespace of its own")
    command = [
        "unshare",
        "-rm",
        sys.executable,
        "-c",
        script,
        *SYNC,
        "steps=6",
        "checkpoint.every=2",
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    statuses = result.stdout.split()
    causes = [line for line in result.stderr.splitlines() if line.startswith("xdapo: ")]
    assert (statuses[0], statuses[-1], statuses.count("1")) == ("1", "0", len(causes))
    assert all("No space left on device" in cause for cause in causes)
    assert all(any(part in cause for cause in causes) for part in ("/journal/", "/checkpoints/"))
    assert "Traceback" not in result.stderr and "goes back" not in result.stderr
    Path("copy").rename(RUN)
    check_is_as_if_unbroken("steps=6")


def test_a_change_to_what_is_learnt_is_shown_and_refused_and_others_are_not(capsys):
    assert go("steps=1") == 0
    before, rows = contents(), Path("data.jsonl").read_text()
    Path("moved.jsonl").write_text(rows)
    Path("other.jsonl").write_text(rows.replace('"answer": 7}', '"answer": 8}'))
    for override, shown in [
        ("seed=1", "seed: 0 -> 1"),
        ("loss.clip_high=0.2", "loss.clip_high: 0.28 -> 0.2"),
        ("filter=none", "-> null"),
        ("schedule=colocated", 'schedule.kind: "synchronous" -> "colocated"'),
        ("model.config_overrides.rms_norm_eps=0.1", "rms_norm_eps: unset -> 0.1"),
        ("data.system=Hello", "the training data"),
        ("data.train=other.jsonl", "the training data"),
    ]:
        assert go("steps=2", override) == 2
        err = capsys.readouterr().err
        assert shown in err
        assert "--accept-changes" in err.splitlines()[-1]
    judge_with("len(response) % 2 == 0")
    assert go("steps=2") == 2
    assert "changed: judger.function" in capsys.readouterr().err
    assert contents() == before

    Path("tiny.py").write_text(CONFIG.replace('tuple("01234")', "tuple('01234')  # low digits"))
    stored = json.loads((RUN / "config.json").read_text())
    del stored["experiment"]["loss"]["dual_clip"]  # as if an earlier release had lacked it
    (RUN / "config.json").write_text(json.dumps(stored))
    assert go("steps=2", "loss.dual_clip=3") == 2
    assert (
        go("steps=2", "data.train=moved.jsonl", "trainer.pack_tokens=99", "judger.workers=1") == 0
    )


def test_a_combined_judger_trains_and_its_order_counts_as_what_is_learnt(capsys):
    def combine(judgers):
        judger = f"judger=c.WeightedJudger(judgers={{{judgers}}}, weights={{'math': 0.5}})"
        Path("tiny.py").write_text(CONFIG.replace("judger=starts_low", judger))

    low, math = "'low': starts_low", "'math': c.MathJudger(extract='last_number')"
    combine(f"{low}, {math}")
    assert go("steps=1", "overlong=none", "judger.judgers.math.timeout_s=9") == 0
    samples = [row for row in lines("samples/step-*") if row["fate"] == "trained"]
    assert {row["parts"]["low"] for row in samples} == {1, -1}
    assert all(row["reward"] == row["parts"]["low"] + row["parts"]["math"] / 2 for row in samples)
    combine(f"{math}, {low}")
    assert go("steps=2", "overlong=none") == 2
    assert 'judger.judgers: ["low", "math"] -> ["math", "low"]' in capsys.readouterr().err


def test_an_accepted_change_applies_to_every_rollout_from_then_on_even_after_a_crash():
    usual = ["schedule=colocated", "schedule.oversample=2", "filter=none", "checkpoint.every=none"]
    assert go("steps=2", *usual) == 0
    changed = [*usual, "sampler.samples=3", "sampler.max_tokens=9"]
    crash_after(3, *changed, "--accept-changes")
    assert go("steps=6", *changed) == 0
    later = [s for step in (3, 4, 5, 6) for s in lines(f"samples/step-{step:06d}.jsonl")]
    trained = [sample for sample in later if sample["fate"] == "trained"]
    assert (len(trained), max(sample["tokens"] for sample in later)) == (4 * 2 * 3, 9)
    rows = lines("metrics.jsonl")
    assert rows[2]["tokens/expired"] >= rows[1]["tokens/expired"] + rows[1]["tokens/pending"] > 0
    draws = {sample["group"] for sample in lines("samples/*") if sample["fate"] == "trained"}
    assert len(draws) == 12


def test_journalled_steps_are_never_replayed_under_another_loss(capsys):
    crash_after(2)
    assert go("steps=3", "loss.clip_low=0.1", "--accept-changes") == 2
    assert "loss.clip_low. First run with the old values and steps=2" in capsys.readouterr().err
    assert go("steps=3", "trainer.lr=1e-9", "--accept-changes") == 0
    assert go("steps=2", "work_dir=two") == 0
    assert (weights(RUN / "hf/final") - weights("two/hf/final")).abs().max() < 1e-6


def test_a_fork_starts_from_any_kept_checkpoint_and_then_stands_alone(capsys):
    crash_after(5, "checkpoint.every=2", "checkpoint.export_every=4")
    before, source = contents(), f"checkpoint.start_from={RUN}/checkpoints/step-2"
    assert go("steps=4", source, "work_dir=same") == 0
    assert weights("same/hf/final").equal(weights(RUN / "hf/step-4"))
    assert "replaying" not in capsys.readouterr().err

    new = [source, "work_dir=fork", "sampler.samples=4", "trainer.lr=1e-5"]
    assert train("steps=3", *new) == 0
    assert contents() == before
    shutil.rmtree(RUN)
    assert train("steps=4", *new) == 0
    first, *rows = lines("metrics.jsonl", "fork")
    assert (steps("fork"), "eval/accuracy" in first, rows[0]["train/lr"]) == ([2, 3, 4], True, 1e-5)
    for fate in FATES:
        reported = [s for n in "34" for s in lines(f"samples/step-*{n}.jsonl", "fork")]
        assert sum(s["tokens"] for s in reported if s["fate"] == fate) == rows[-1][f"tokens/{fate}"]


def test_a_fork_that_cannot_work_is_refused_with_its_cause(capsys, tmp_path):
    assert go("steps=1") == 0
    source = f"checkpoint.start_from={RUN}/checkpoints/step-1"
    wider = save_model(tmp_path / "wider", intermediate_size=64)
    for overrides, cause in [
        ([source, f"work_dir={RUN}"], "a WORK_DIR of its own"),
        ([f"checkpoint.start_from={RUN}"], "choose one of runs/tiny/checkpoints/step-1"),
        ([f"checkpoint.start_from={RUN}/hf/final"], "goes in MODEL_PATH"),
        ([source, "steps=1"], "1 are done already"),
        ([source, f"model.path={wider}"], "is not of this model"),
    ]:
        assert go("steps=3", "work_dir=fork", *overrides) == 2
        assert cause in capsys.readouterr().err.splitlines()[-1]


def test_a_start_that_finished_no_step_gives_way_to_other_settings():
    judge_with("False")
    assert train("filter.max_batches=1") == 1
    Path("tiny.py").write_text(CONFIG)
    assert train("steps=1") == 0
    assert steps() == [0, 1]


def test_responses_that_a_broken_judger_failed_on_are_judged_after_a_resume():
    judge_with('__import__("os").stat("mended") and response[:1] in tuple("01234")')
    assert go("steps=1", "judger.cut_off=judge") == 1
    Path("mended").touch()
    assert go("steps=1", "judger.cut_off=judge") == 0
    assert lines("metrics.jsonl")[0]["tokens/failed"] == 0


def test_a_judgers_usual_share_of_errors_is_not_judged_again(monkeypatch):
    judge_with('1 / (len(response) != 3) and response[:1] in tuple("01234")')
    options = ["steps=1", "sampler.prompts=20", "filter=none", "judger.max_error_rate=0.3"]
    with monkeypatch.context() as patch:
        patch.setattr(MasterOptimizer, "step", lambda *_: (_ for _ in ()).throw(RunError("stop")))
        assert go(*options) == 1
    monkeypatch.delattr(Scorer, "_score")
    assert go(*options) == 0
    assert lines("metrics.jsonl")[0]["tokens/failed"] > 0


@pytest.mark.parametrize(
    "code",
    [
        "BONUS = {}\ndef helper(): return BONUS\ndef judge(r, a): return [helper() for _ in r]",
        "def make(n):\n    return lambda r, a: n\njudge = make({})",
        "class J:\n    def __call__(self, r, a): ...\njudge = J()\njudge.n = {}",
        "from functools import partial\njudge = partial(max, key={})",
    ],
)
def test_a_judger_is_known_by_the_values_that_it_reads(code):
    def described(value):
        Path("own.py").write_text(
            f"{code.format(value)}\n{CONFIG}".replace("=starts_low", "=judge")
        )
        return as_json(load_experiment(Path("own.py")).model_dump())

    assert described(1) == described(1) != described(22)


def test_the_lock_does_not_live_on_in_a_forked_child():
    folder = RunFolder(load_experiment(Path("tiny.py")))
    folder.open()
    started, ending = os.pipe(), os.pipe()
    if not (child := os.fork()):
        os.write(started[1], b".")
        os._exit(len(os.read(ending[0], 1)))
    try:
        os.read(started[0], 1)
        folder.close()
        folder.open()
        folder.close()
    finally:
        os.write(ending[1], b".")
        os.waitpid(child, 0)


@pytest.mark.gpu
def test_a_run_on_cuda_goes_on_from_its_checkpoint():
    assert go("steps=2", "resources.device=cuda") == 0
    assert go("steps=3", "resources.device=cuda", "trainer.lr=1e-12", "--accept-changes") == 0
    assert (weights(RUN / "hf/final") - weights(RUN / "hf/step-2")).abs().max() < 1e-6
    assert lines("metrics.jsonl")[-1]["mismatch/fresh_abs_mean"] < 0.1


def test_a_resume_keeps_the_size(monkeypatch, capsys):
    sizes = "experiment = c.by_size(full=experiment.replace(seed=1), small=experiment)"
    sizes += ".replace(steps=5)"  # as a user adds to a config
    Path("tiny.py").write_text(CONFIG + sizes)
    monkeypatch.setenv("SIZE", "full")
    assert go("steps=1") == 0
    monkeypatch.delenv("SIZE")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert go("steps=2") == 0
    assert "full size, because the run began with it" in capsys.readouterr().err


def test_a_second_launcher_on_the_same_folder_is_refused(capsys):
    first = RunFolder(load_experiment(Path("tiny.py")))
    first.open()
    assert train() == 2
    assert "another launcher" in capsys.readouterr().err
    first.close()


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"hf/model/weights": ""}, "left as it is"),
        ({"config.json": '{"model_type": "llama"}'}, "left as it is"),
        ({"config.json": '{"format_version": 99}'}, "upgrade xdapo"),
    ],
)
def test_a_folder_that_is_not_a_run_of_this_release_is_left_alone(files, cause, capsys):
    for name, text in files.items():
        (RUN / name).parent.mkdir(parents=True)
        (RUN / name).write_text(text)
    before = contents()
    assert train() == 2
    assert cause in capsys.readouterr().err
    assert contents() == before


@pytest.mark.parametrize(
    ("setting", "change"),
    [
        ("model.lora={}", "seed=7"),
        ("loss.critic={}", "trainer.lr=1e-4"),
        ("loss.type=dr_grpo", "sampler.max_tokens=48"),
    ],
)
def test_a_replay_refuses_what_only_some_settings_make_the_trainer_read(setting, change, capsys):
    crash_after(1, setting)
    assert go("steps=99", setting, change, "--accept-changes") == 2
    assert f"needs its own {change.partition('=')[0]}" in capsys.readouterr().err


@pytest.mark.parametrize(("change", "status"), [("penalty=0.5", 0), ("filter=true", 2)])
def test_a_replay_reads_the_overlong_filter_but_not_the_penalty(change, status):
    crash_after(1, setting := "overlong.buffer_tokens=8")
    assert go("steps=2", setting, f"overlong.{change}", "--accept-changes") == status


def test_a_critic_can_join_a_run_and_leave_it():
    for steps, *critic in (["steps=1"], ["steps=2", "loss.critic={}"], ["steps=3"]):
        assert go(steps, *critic, "--accept-changes") == 0
    assert ["train/value_loss" in row for row in lines("metrics.jsonl")] == [False, True, False]

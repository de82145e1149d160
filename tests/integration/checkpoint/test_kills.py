"""Runs that are killed again and again: real ones by SIGKILL, and many more scripted ones."""

import asyncio
import os
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from paths import HELPERS
from project import FATES, lines, weights
from scheduling import Simulation, schedules

from xdapo import config as c
from xdapo.algo.advantages import compute_advantages
from xdapo.checkpoint.checkpoints import open_checkpoint
from xdapo.checkpoint.journal import Journal
from xdapo.checkpoint.resume_point import ResumePoint
from xdapo.errors import RunError
from xdapo.orchestrator.buffer.replay import ReplayBuffer
from xdapo.orchestrator.checkpoint_manager import CheckpointManager
from xdapo.types import Batch, Fate, Verdict

OFTEN = ["checkpoint.every=2", "checkpoint.export_every=5", "evaluator.every=5", "data.holdout=4"]


def killed(kills, *overrides, seed=0):
    script = HELPERS / "killer.py"
    command = [sys.executable, script, str(kills), str(seed), *OFTEN, *overrides]
    result = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stderr[-4000:]
    assert "Traceback" not in result.stderr
    events = lines("events.jsonl", ".")
    Path("events.jsonl").unlink()
    return events


def check_reports(steps):
    rows, samples = lines("metrics.jsonl"), lines("samples/step-*")
    assert [row["step"] for row in rows] == list(range(steps + 1))
    assert [row["step"] for row in rows if "eval/accuracy" in row] == list(range(0, steps + 1, 5))
    for fate in FATES:
        reported = [s for s in lines("samples/step-*") if s["fate"] == fate]
        late = [s for s in lines(f"samples/step-{steps + 1:06d}.jsonl") if s["fate"] == fate]
        total = sum(s["tokens"] for s in reported) - sum(s["tokens"] for s in late)
        assert total == rows[-1][f"tokens/{fate}"]
    assert len(list(Path("runs/tiny/hf").iterdir())) == steps // 5 + 2
    best = max(rows[::5], key=lambda row: row["eval/accuracy"])["step"]
    expected = f"runs/tiny/hf/step-{best}" if best else os.environ["MODEL_PATH"]
    assert weights("runs/tiny/hf/best").equal(weights(expected))
    assert not [*Path("runs/tiny").rglob("*.partial"), *Path("runs/tiny").glob("abandoned")]
    return samples


@pytest.mark.usefixtures("project")
def test_a_synchronous_run_killed_20_times_trains_as_an_unbroken_one(model_dir):
    options = ["steps=30", "schedule=synchronous", "schedule.oversample=0.5", "trainer.lr=2e-4"]
    options.append("trainer.lr_schedule=linear")
    unbroken = {e[1]: e for e in killed(0, *options, "work_dir=unbroken") if e[0] == "trained"}
    events = killed(20, *options)

    places = [event[1] for event in events if event[0] == "killed"]
    assert len(places) == 20
    assert sum("checkpoints" in place and ".partial" in place for place in places) >= 3
    trained = [event for event in events if event[0] == "trained"]
    assert len(trained) > 30  # some were replayed
    assert all(event == unbroken[event[1]] for event in trained)
    ours, theirs = weights("runs/tiny/hf/final"), weights("unbroken/hf/final")
    assert (ours - theirs).norm() < 0.01 * (theirs - weights(model_dir)).norm()
    check_reports(30)
    assert lines("metrics.jsonl")[-1]["tokens/filtered"] > 0


@pytest.mark.usefixtures("project")
def test_an_asynchronous_run_loses_no_prompt_and_generates_nothing_finished_again():
    # With staleness to spare nothing expires, which would be a reason to generate again.
    events = killed(8, "steps=15", "schedule.max_staleness=99", "trainer.lr=2e-4", seed=1)
    finished = set()
    for kind, seed, *rest in events:
        is_for_training = kind == "generated" and rest[1] >= 0  # evaluations' groups are below 0
        assert not (is_for_training and seed in finished)
        if kind == "finished":
            finished.add(seed)
    assert any(event[0] == "generated" and event[2] for event in events)

    draws = Counter(sample["group"] for sample in check_reports(15))
    assert set(draws.values()) == {6}  # each one's siblings, once
    buffer = open_checkpoint(Path("runs/tiny/checkpoints/step-15")).header["buffer"]
    assert draws.keys() | {*buffer["open"], *buffer["ready"]} == set(range(buffer["drawn"]))
    assert sum(row["rollout/resumed"] for row in lines("metrics.jsonl")[1:]) > 0


class CrashError(Exception):
    pass


class Crashing(Simulation):
    """The real journal and recovery, with a trainer that only notes what it is given."""

    crashes = 0

    async def score_response(self, problem, rollout, version):
        key = rollout.seed, rollout.versions[0][0]
        assert key not in self.judged
        try:
            await super().score_response(problem, rollout, version)
        except asyncio.CancelledError:  # a judger may swallow it, and answer for an expired group
            rollout.verdict = Verdict(0.0, False)
        else:
            self.judged.update([key] if rollout.verdict else [])

    async def step(self, batch):
        self.batches.append([group for update in batch.minibatches for group, _ in update])
        return {"train/grad_norm": 1.0}

    async def loop(self):
        self.judged, self.fates = set(), []
        with tempfile.TemporaryDirectory() as folder:
            while True:
                with suppress(CrashError):
                    return await self.launch(Path(folder))
                self.crashes += 1

    async def launch(self, folder):
        before = [
            [(g.number, [r.ids.tolist() for r in g.rollouts]) for g in b] for b in self.batches
        ]
        self.sampler.drawn, self.batches, self.fates, self.engine.jobs = 0, [], [], []
        self.buffer = ReplayBuffer(self.sampler, self.prompts, self.schedule, self.filter)
        same = SimpleNamespace(text="{}", record={}, changes_since=lambda _: [])
        experiment = c.Experiment(name="x", steps=1)
        start = ResumePoint(same, None, Journal(folder / "journal").segments_after(0))
        checkpoints = CheckpointManager(experiment, [], folder, start, self.buffer, self)
        async for settled, _ in checkpoints.recover():
            self.fates += settled
        assert before == [
            [(g.number, [r.ids.tolist() for r in g.rollouts]) for g in b] for b in self.batches
        ]
        await checkpoints.open_journal()
        producer = self.producer(checkpoints.journal)
        producer.restart_open_groups()
        try:
            while self.buffer.version != self.steps and await self.one_step(producer, checkpoints):
                await self.overlap(producer)
        finally:
            await producer.close()
            checkpoints.journal.close()

    def tempt_fate(self, chance):
        if self.crashes < 12 and self.rng.random() < chance:
            raise CrashError

    async def one_step(self, producer, checkpoints):
        waiting = asyncio.create_task(producer.next_batch())
        try:
            for _ in range(100_000):
                await asyncio.sleep(0)
                if waiting.done():
                    break
                self.tempt_fate(0.02)
                self.engine.tick()
        finally:
            waiting.cancel()
        if groups := waiting.result():
            await self.overlap(producer)
            await producer.pause()
            await self.pass_time(12)
            self.tempt_fate(0.2)
            metrics = await self.step(
                batch := Batch.split(compute_advantages(groups, c.PolicyLoss()), 2, lr=1.0)
            )
            self.engine.version += 1
            checkpoints.record_step(batch, record := producer.finish_step(), metrics)
            self.fates += record.settled
        return bool(groups)


@settings(derandomize=True, database=None, deadline=None, max_examples=120)
@given(
    schedule=schedules,
    filter=st.sampled_from([None, c.DynamicSampling(max_batches=6, on_exhausted="train")]),
    problems=st.integers(5, 30),
    prompts=st.integers(1, 5),
    capacity=st.sampled_from([3, 1000]),
    mishaps=st.sampled_from([0, 0.05]),
    seed=st.integers(0, 10**6),
)
def test_under_any_schedule_crashes_leave_each_draw_in_exactly_one_place(**options):
    run = Crashing(**options, epochs=2)
    try:
        run.run()
        assert (run.sampler.drawn, run.buffer.pending()) == (2 * run.problems, [])
    except RunError as error:
        assert "too little learning signal" in str(error)
    fates = [*run.fates, *run.buffer.record.settled]
    places = [s.group for s in fates if s.fate is not Fate.EXPIRED] + run.buffer.pending()
    assert sorted(group.number for group in places) == list(range(run.sampler.drawn))
    assert [s.group for s in fates if s.fate is Fate.TRAINED] == sum(run.batches, [])  # noqa: RUF017
    bound = getattr(run.schedule, "max_staleness", 0)
    for version, batch in enumerate(run.batches):
        for rollout in (rollout for group in batch for rollout in group.rollouts):
            assert rollout.ids.tolist() == rollout.token_versions().tolist()
            assert rollout.finish and version - bound <= rollout.ids.min()
    assert run.buffer.totals()["generated"] <= run.engine.made

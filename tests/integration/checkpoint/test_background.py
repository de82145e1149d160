"""Checkpoints that are written while training goes on, to storage that the test holds up."""

import signal
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from project import CONFIG, lines, train, weights
from safetensors.torch import load_file

from xdapo.checkpoint.checkpoints import checkpoint_steps, open_checkpoint
from xdapo.trainer import checkpoint_io
from xdapo.trainer.worker import TrainWorker
from xdapo.utils import disk

pytestmark = pytest.mark.usefixtures("project")

RUN = Path("runs/tiny")
OPTIONS = ["schedule=synchronous", "evaluator=none", "filter=none", "checkpoint.every=2"]
KILLED_WHILE_WRITING = """
import os, signal, threading
from xdapo.trainer import checkpoint_io

is_half_written = threading.Event()

def save_shard(path, tensors, own=checkpoint_io.save_shard):
    checksum = own(path, tensors)
    if "step-4" in path.parent.name:
        is_half_written.set()
        threading.Event().wait()
    return checksum

def kill(metrics):
    if metrics["step"] == 5 and is_half_written.wait(60):
        os.kill(os.getpid(), signal.SIGKILL)

checkpoint_io.save_shard = save_shard
experiment = experiment.replace(callbacks=[kill])
"""


@pytest.fixture
def storage(monkeypatch):
    """Writes nothing of step 2 until step 3 is trained, and notes what was whole by then."""
    state = SimpleNamespace(is_free=threading.Event(), whole_at_step_3=None, error=None)
    save_shard, step = checkpoint_io.save_shard, TrainWorker.step

    def held_up(path, tensors):
        if "step-2" in path.parent.name:
            assert state.is_free.wait(60)
            if state.error:
                with disk.explain_write_errors(path):
                    raise state.error
        return save_shard(path, tensors)

    def step_and_free(worker, *arguments):
        stats = step(worker, *arguments)
        if worker.version == 3:
            state.whole_at_step_3 = checkpoint_steps(RUN)
            state.is_free.set()
        return stats

    monkeypatch.setattr(checkpoint_io, "save_shard", held_up)
    monkeypatch.setattr(TrainWorker, "step", step_and_free)
    return state


def test_training_goes_on_and_the_checkpoint_holds_its_own_step(storage, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(disk, "file_checksum", None)  # nothing is read back
        assert train(*OPTIONS, "checkpoint.export_every=2") == 0
    assert storage.whole_at_step_3 == []
    folder = open_checkpoint(RUN / "checkpoints/step-2").path
    saved, exported = (
        load_file(path)
        for path in (folder / "weights-00000.safetensors", RUN / "hf/step-2/model.safetensors")
    )
    assert all(saved[name].equal(tensor) for name, tensor in exported.items())
    assert not weights(RUN / "hf/final").equal(weights(RUN / "hf/step-2"))
    assert [row.get("time/save_s", 0) > 0 for row in lines("metrics.jsonl")] == [False, True, False]

    assert train(*OPTIONS, "work_dir=waiting", "checkpoint.background=false") == 0
    waited = open_checkpoint(Path("waiting/checkpoints/step-2"))
    assert waited.header["files"] == open_checkpoint(folder).header["files"]


def test_a_write_that_fails_ends_the_run_and_loses_no_step(storage, capsys):
    storage.error = OSError(28, "No space left on device")
    assert train(*OPTIONS, "steps=5", "checkpoint.keep_every=2") == 1
    assert "No space left" in capsys.readouterr().err
    assert 2 not in checkpoint_steps(RUN) and not list(RUN.rglob("*.partial"))
    storage.error = None
    assert train(*OPTIONS, "steps=5", "checkpoint.keep_every=2") == 0
    assert checkpoint_steps(RUN) == [2, 4, 5]
    assert train(*OPTIONS, "steps=5", "work_dir=unbroken") == 0
    assert weights(RUN / "hf/final").allclose(weights("unbroken/hf/final"), atol=1e-4)


def test_a_kill_during_a_write_loses_no_step_and_no_checkpoint_that_was_to_be_kept():
    options = [*OPTIONS, "steps=6", "checkpoint.every=none", "checkpoint.keep_every=2"]
    Path("killed.py").write_text(CONFIG + KILLED_WHILE_WRITING)
    command = [sys.executable, "-m", "xdapo.launch", "killed.py", *options]
    assert subprocess.run(command, capture_output=True).returncode == -signal.SIGKILL
    assert checkpoint_steps(RUN) == [2] and list(RUN.glob("checkpoints/.step-4*/weights-*"))
    rows = lines("metrics.jsonl")
    assert train(*options) == train(*options, "work_dir=unbroken") == 0
    assert len(rows) == 5 and lines("metrics.jsonl")[:5] == rows
    assert checkpoint_steps(RUN) == [2, 4, 5, 6] and not list(RUN.rglob("*.partial"))
    for step in (4, 6):
        file = f"checkpoints/step-{step}/weights-00000.safetensors"
        torch.testing.assert_close(
            load_file(RUN / file), load_file(f"unbroken/{file}"), atol=1e-4, rtol=0
        )


def test_without_room_for_a_copy_training_waits(monkeypatch, capsys):
    monkeypatch.setattr(checkpoint_io, "_FREE_MEMORY_FRACTION", 0)
    monkeypatch.setattr(checkpoint_io, "WorkThread", None)
    assert train(*OPTIONS) == 0
    assert "too little host memory" in capsys.readouterr().err
    assert open_checkpoint(RUN / "checkpoints/step-2").step == 2

"""hf/best is the model of the best evaluation, however the run went."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from project import train, weights
from transformers import AutoModelForCausalLM

from xdapo.checkpoint.folder import export_step
from xdapo.cli import run_command
from xdapo.errors import RunError
from xdapo.orchestrator.exporter import Exporter
from xdapo.orchestrator.hooks import Hooks
from xdapo.orchestrator.loop import Orchestrator

RUN = Path("runs/tiny")
BEST = RUN / "hf/best"
QUICK = ["schedule=synchronous", "sampler.prompts=2", "data.holdout=1", "evaluator.every=1"]


@pytest.fixture
def scores(project, monkeypatch):
    """The accuracy that each step's evaluation gets."""
    by_step = {}

    async def evaluate(hooks, step, own=Hooks._evaluate):
        await own(hooks, step)
        hooks._row["eval/accuracy"] = by_step.get(step, 0.0)

    monkeypatch.setattr(Hooks, "_evaluate", evaluate)
    return by_step


def go(*overrides):
    return train(*QUICK, *overrides)


def saved_weights(step, run=RUN):
    out = f"{run}-{step}"
    assert run_command(["export", f"{run}/checkpoints/step-{step}", out]) == 0
    return weights(out)


def test_it_follows_an_extension_and_a_fork_and_shares_the_final_models_weights(scores):
    scores.update({1: 0.5, 2: 0.5, 3: 0.9})
    options = ["checkpoint.keep_best=false", "checkpoint.keep_every=1"]
    assert go("steps=2", *options) == 0
    assert export_step(BEST) == 1 and weights(BEST).equal(saved_weights(1))
    assert run_command(["export", str(RUN), "chosen"]) == 0
    assert weights("chosen").equal(weights(BEST))
    assert go("steps=3", *options) == 0
    assert (BEST / "model.safetensors").samefile(RUN / "hf/final/model.safetensors")
    assert weights(BEST).equal(saved_weights(3))

    scores[3] = 0.1
    assert go("steps=3", f"checkpoint.start_from={RUN}/checkpoints/step-2", "work_dir=fork") == 0
    assert weights("fork/hf/best").equal(saved_weights(2))


@pytest.mark.parametrize("lora", [[], ["model.lora.export=adapter"]], ids=["full", "adapter"])
def test_step_0_is_written_only_at_the_end(scores, lora, monkeypatch):
    held = []

    async def note(hooks, step):
        held.append(export_step(BEST))

    scores[0] = 0.5
    monkeypatch.setattr(Hooks, "_call_callbacks", note)
    assert go("steps=2", "evaluator.every=2", *lora) == 0
    assert held == [None, None]
    ids = torch.arange(9)[None]
    best, base, final = (
        AutoModelForCausalLM.from_pretrained(path)(ids).logits
        for path in (BEST, os.environ["MODEL_PATH"], RUN / "hf/final")
    )
    assert best.equal(base) and not best.equal(final)


def test_a_kill_before_it_is_written_and_a_rewind_leave_it_right(scores):
    async def killed(exporter, name, step, own=Exporter.export):
        if step == 2:
            raise RunError("killed")
        await own(exporter, name, step)

    async def nothing(*_, **__):
        pass

    scores.update({1: 0.3, 2: 0.6})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Exporter, "export", killed)
        patch.setattr(Orchestrator, "_save_on_stop", nothing)
        assert go("steps=3") == 1
    assert export_step(BEST) == 1
    assert go("steps=3", "checkpoint.keep_last=3") == 0
    assert weights(BEST).equal(saved_weights(2))

    for step in (2, 3):
        shutil.rmtree(RUN / f"checkpoints/step-{step}")
    scores[2] = 0.1
    assert go("steps=2", "--no-replay") == 0
    assert export_step(RUN / "abandoned/1/hf/best") == 2
    assert weights(BEST).equal(saved_weights(1))


def test_a_run_without_it_gets_it_from_a_replay_or_else_the_best_that_is_kept(scores, capsys):
    scores.update({1: 0.6, 2: 0.3})
    options = ["steps=2", "checkpoint.keep_best=false"]
    assert go(*options) == 0
    expected = weights(BEST)
    shutil.rmtree(BEST)
    assert go(*options) == 0  # it is finished, so nothing is trained
    assert "cannot be the model of step 1" in capsys.readouterr().err
    assert weights(BEST).equal(weights(RUN / "hf/final"))
    shutil.rmtree(RUN / "checkpoints")
    assert go(*options, "steps=3") == 0
    assert export_step(BEST) == 1 and torch.allclose(weights(BEST), expected, atol=1e-6)

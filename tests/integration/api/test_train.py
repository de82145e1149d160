"""`xdapo.train` and its siblings, called from this process."""

import asyncio
import gc
import json
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from project import CONFIG, lines, train, weights
from tiny import make_model, make_tokenizer

import xdapo
from xdapo import config as c
from xdapo.cli import run_command
from xdapo.engine.serving import ServingEngine
from xdapo.model.source import find_model
from xdapo.orchestrator.hooks import Hooks
from xdapo.trainer.worker import TrainWorker

pytestmark = pytest.mark.usefixtures("project")

REPEATABLE = ("schedule=synchronous", "sampler.prompts=2", "trainer.lr=5e-4")


def tiny(*overrides, **changes):
    return xdapo.load_config("tiny.py", *REPEATABLE, *overrides).replace(**changes)


def steps(rows):
    return [row["step"] for row in rows]


def state(folder="runs/tiny"):
    return json.loads(Path(folder, "status.json").read_text())["state"]


@pytest.fixture
def models(monkeypatch):
    """Weak references to each model that is trained."""
    seen = []

    def note(worker, model, *arguments, init=TrainWorker.__init__, **keywords):
        seen.append(weakref.ref(model))
        init(worker, model, *arguments, **keywords)

    monkeypatch.setattr(TrainWorker, "__init__", note)
    return seen


def test_a_script_a_thread_and_a_coroutine_all_train_as_the_command_line_does(models):
    threads = set(threading.enumerate())
    assert train(*REPEATABLE) == 0
    results = [xdapo.train(tiny(name="script"))]
    with ThreadPoolExecutor(2) as pool:  # two at once, too
        results += pool.map(xdapo.train, [tiny(name="first"), tiny(name="second")])
    results.append(asyncio.run(xdapo.train_async(tiny(name="async"))))
    for result in results:
        assert torch.equal(weights(result.model_path), weights("runs/tiny/hf/final"))
        assert result.metrics == lines("metrics.jsonl", result.folder)
        assert steps(result.metrics) == [0, 1, 2, 3] and result.folder.is_absolute()
    gc.collect()
    assert [model() for model in models] == [None] * 5
    for thread in set(threading.enumerate()) - threads:
        if thread.name.startswith("xdapo"):
            thread.join(10)
            assert not thread.is_alive()


def test_a_finished_run_returns_its_result_again_with_its_best_export():
    scores = iter([0.0, 0.0, 1.0, 0.0])  # of the evaluations at steps 0 to 3

    def reward(response, answer, held_out=False):
        return next(scores) if held_out else float(response[:1] in tuple("01234"))

    Path("eval.jsonl").write_text('{"question": "One?", "answer": 1, "held_out": true}')
    experiment = tiny(
        "data.eval=eval.jsonl",
        "evaluator.every=1",
        "checkpoint.export_every=1",
        "filter=none",
        judger=c.FunctionJudger(function=reward, cut_off="judge"),
    )
    result = xdapo.train(experiment)
    assert result.best_model_path == result.folder / "hf/best"
    assert weights(result.best_model_path).equal(weights(result.folder / "hf/step-2"))
    assert xdapo.train(experiment) == result
    assert xdapo.train(tiny("evaluator=none", "steps=1", name="other")).best_model_path is None


def test_a_run_starts_one_way_and_resumes_another():
    assert train(*REPEATABLE, "steps=1") == 0
    Path("script.py").write_text(
        f"{CONFIG}\nimport sys, xdapo\n"
        "loaded = xdapo.load_config('tiny.py', 'steps=2', *sys.argv[1:])\n"
        "xdapo.train(loaded.replace(judger=starts_low))\n"
    )
    subprocess.run([sys.executable, "script.py", *REPEATABLE], check=True)
    assert train(*REPEATABLE) == 0
    assert steps(lines("metrics.jsonl")) == [0, 1, 2, 3]
    unbroken = xdapo.train(tiny(name="unbroken"))
    assert torch.equal(weights(unbroken.model_path), weights("runs/tiny/hf/final"))


def test_the_environment_applies_to_load_config_and_not_to_train(monkeypatch):
    experiment = tiny("steps=1")
    monkeypatch.setenv("WORK_DIR", "elsewhere")
    monkeypatch.setenv("DATA_PATH", "missing.jsonl")
    assert xdapo.train(experiment).folder == Path("runs/tiny").absolute()
    assert (tiny().work_dir, tiny().data.train) == ("elsewhere", "missing.jsonl")


def test_errors_are_exceptions_with_advice_in_pythons_terms():
    with pytest.raises(xdapo.InputError, match=r"xdapo\.load_config reads a file"):
        xdapo.train("tiny.py")
    with pytest.raises(xdapo.InputError, match="a string of its own"):
        xdapo.load_config("tiny.py", ["steps=1"])
    with pytest.raises(xdapo.InputError, match=r"use model=c\.Model\(path="):
        xdapo.train(tiny(model=c.Model()))
    xdapo.train(tiny("steps=1"))
    with pytest.raises(xdapo.InputError, match="use accept_changes=True"):
        xdapo.train(tiny("trainer.lr=1e-5"))
    assert xdapo.train(tiny("trainer.lr=1e-5"), accept_changes=True).metrics[-1]["train/lr"] == 1e-5
    with pytest.raises(xdapo.RunError, match="all wrong"):
        xdapo.train(tiny("filter.max_batches=2", name="dry", judger=lambda *_: False))


def test_evaluate_returns_what_the_command_prints(capsys):
    assert run_command(["eval", "tiny.py", *REPEATABLE]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert xdapo.evaluate(tiny(), samples="responses.jsonl") == printed
    assert len(lines("responses.jsonl", ".")) == printed["eval/problems"] == 16
    assert not Path("runs/tiny/metrics.jsonl").exists()


def test_callbacks_see_each_row_can_stop_the_run_and_may_change_on_a_resume():
    seen, awaited = [], []

    def stop_at_two(metrics):
        if metrics.pop("step") == 2:  # its own copy
            raise xdapo.StopTraining("good enough")

    async def later(metrics):
        await asyncio.sleep(0)
        awaited.append(metrics["step"])

    experiment = tiny("steps=50", callbacks=[stop_at_two, seen.append, later])
    result = xdapo.train(experiment)
    assert seen == result.metrics[1:] and awaited == [1, 2]
    assert "eval/accuracy" in seen[1] and state() == "finished"
    assert xdapo.train(experiment) == result and len(seen) == 2
    extended = xdapo.train(tiny("steps=3", callbacks=[seen.append]))
    assert steps(seen) == [1, 2, 3] == steps(extended.metrics[1:])
    assert torch.equal(
        weights(extended.model_path), weights(xdapo.train(tiny(name="b")).model_path)
    )


def test_a_callbacks_error_is_raised_as_it_is_and_loses_no_step(models):
    with pytest.raises(KeyError, match="no/such") as kept:
        xdapo.train(tiny(callbacks=[lambda metrics: metrics["no/such"]]))
    gc.collect()
    assert models[0]() is None and kept.traceback[-1].locals["metrics"]["step"] == 1
    assert state() == "failed" and Path("runs/tiny/checkpoints/step-1").exists()
    seen = []
    assert steps(xdapo.train(tiny(callbacks=[seen.append])).metrics) == [0, 1, 2, 3]
    assert steps(seen) == [1, 2, 3]


def test_a_callbacks_stop_outlasts_a_fault_before_the_run_has_finished(monkeypatch):
    def stop_once(metrics):
        if metrics["step"] == 1:
            raise xdapo.StopTraining

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Hooks, "on_finish", lambda *_: 1 / 0)
        xdapo.train(tiny(callbacks=[stop_once]))
    assert steps(xdapo.train(tiny(callbacks=[stop_once])).metrics) == [0, 1]


def test_an_async_judger_runs_on_the_main_thread_as_signal_alarm_needs():
    async def reward(response, answer):
        signal.signal(signal.SIGUSR1, signal.getsignal(signal.SIGUSR1))
        return response[:1] in tuple("01234")

    assert xdapo.train(tiny("steps=1", judger=reward)).metrics[1]["rollout/judger_errors"] == 0


def test_threads_load_tied_models_at_once():
    make_model().save_pretrained("tied")
    make_tokenizer().save_pretrained("tied")
    source = find_model(c.Model(path="tied"))
    with ThreadPoolExecutor(4) as pool:
        for model in pool.map(source.load_weights, [torch.device("cpu")] * 40):
            assert model.lm_head.weight is model.get_input_embeddings().weight


def test_ctrl_c_saves_the_run_and_frees_the_model(models):
    def interrupt(metrics):
        if metrics["step"] == 2:
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(5)

    with pytest.raises(KeyboardInterrupt) as kept:  # as a notebook keeps its last traceback
        xdapo.train(tiny(callbacks=[interrupt]))
    gc.collect()
    assert kept.value and models[0]() is None
    assert state() == "stopped" and Path("runs/tiny/checkpoints/step-2").exists()
    assert steps(xdapo.train(tiny()).metrics) == [0, 1, 2, 3]


@pytest.mark.parametrize("when", ["set-up", "training"])
async def test_cancelling_train_async_leaves_no_task_and_a_run_that_resumes(when):
    reached, loop = asyncio.Event(), asyncio.get_running_loop()

    async def on_step(metrics):
        assert asyncio.get_running_loop() is loop
        reached.set()

    run = asyncio.create_task(xdapo.train_async(tiny("steps=999", callbacks=[on_step])))
    await (asyncio.sleep(0) if when == "set-up" else reached.wait())
    run.cancel()
    with pytest.raises(asyncio.CancelledError):
        await run
    assert asyncio.all_tasks() == {asyncio.current_task()}
    assert Path("runs/tiny/hf/stopped").exists() == (when == "training")
    assert steps((await xdapo.train_async(tiny())).metrics) == [0, 1, 2, 3]


def test_a_long_rollout_or_evaluation_prints_a_line_now_and_then(monkeypatch, capsys):
    async def slowly(engine, request, generate=ServingEngine.generate):
        await asyncio.sleep(0.2)
        return await generate(engine, request)

    monkeypatch.setattr(ServingEngine, "generate", slowly)
    monkeypatch.setattr("xdapo.monitor.console._QUIET_S", 0.05)
    xdapo.train(tiny("steps=1"))
    printed = capsys.readouterr().err
    assert "evaluating for 0:00:00: 0 of 16 responses finished" in printed
    assert "generating for 0:00:00: 0 responses finished, 0 of 0 judged groups kept" in printed
    xdapo.evaluate(tiny())
    assert "evaluating for 0:00:00: 0 of 16 responses finished" in capsys.readouterr().err


def test_importing_xdapo_imports_nothing_slow():
    code = "import sys, xdapo; print(*{'torch', 'ray', 'datasets', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""

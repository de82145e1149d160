"""Each warning, on a real run that should raise it and on one that should not."""

import asyncio
import json
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
from project import judge_with, lines, train

from xdapo.checkpoint.fingerprint import as_json
from xdapo.config.loading import load_experiment
from xdapo.engine.serving import ServingEngine
from xdapo.monitor.dashboard.overview import states
from xdapo.monitor.dashboard.reader import RunReader
from xdapo.monitor.health import check_health, flatten_settings
from xdapo.resources.placement import place
from xdapo.trainer.local import LocalTrainer
from xdapo.types import Rollout

pytestmark = pytest.mark.usefixtures("project")

USUAL = ["steps=6", "evaluator=none", "trainer.lr=1e-4", "sampler.prompts=2", "overlong=none"]
USUAL += [f"sampler.stop={list(range(150, 200))}"]  # or this model would mostly be cut off
APART = ["schedule=disaggregated", "resources.workers_per_node=2"]


def warnings_of(capsys, *overrides):
    """They are the same in the terminal as on the page."""
    train(*USUAL, *overrides)
    settings = flatten_settings(json.loads(Path("runs/tiny/config.json").read_text())["experiment"])
    found, printed = check_health(lines("metrics.jsonl"), settings), capsys.readouterr().err
    assert len(lines("metrics.jsonl")) >= 3, printed
    assert states([RunReader(Path("runs/tiny"))])[0]["warnings"] == list(found.values())
    for text in found.values():
        assert printed.count(text.rpartition(". ")[2]) == 1
    return found


def test_a_healthy_run_raises_none(capsys):
    assert warnings_of(capsys) == {}


@pytest.mark.parametrize(
    ("name", "setting", "overrides"),
    [
        ("cut_off", "sampler.max_tokens", ["sampler.max_tokens=2", "judger.cut_off=judge"]),
        ("no_answer", "data.template", ["judger=math", "filter=none", "steps=3"]),
        ("expired", "schedule.oversample", ["schedule=synchronous", "schedule.oversample=2"]),
    ],
)
def test_a_bad_setting_is_named(name, setting, overrides, capsys):
    found = warnings_of(capsys, *overrides)
    assert list(found) == [name]
    assert setting in found[name]


def test_an_evaluation_that_is_cut_off_is_told_at_once_with_its_own_setting(capsys):
    sets = ["evaluator.sets.short.max_tokens=1", "evaluator.sets.long.temperature=1"]
    assert train(*USUAL[2:], "steps=1", "evaluator.at_start=false", *sets) == 0
    [warning] = states([RunReader(Path("runs/tiny"))])[0]["warnings"]
    assert "of short at step 1" in warning and "evaluator.sets.short.max_tokens" in warning
    assert capsys.readouterr().err.count(warning) == 1


@pytest.mark.parametrize(
    ("figures", "told"),
    [
        ({"cut_off": 1, "no_answer": 1}, ["100% of responses are cut off"]),
        ({"no_answer": 0.9}, ["no answer in 90%"]),
        ({"judger_errors": 8, "no_answer": None}, ["failed on 8 of 8"]),
        ({"cut_off": 0.5, "no_answer": 0.25, "judger_errors": 2}, []),
    ],
)
def test_only_the_latest_evaluation_is_warned_of(figures, told):
    latest = {f"eval/{key}": value for key, value in figures.items()}
    rows = [{"step": 0, "eval/cut_off": 1}, {"step": 1, "eval/problems": 4, "eval/samples": 2}]
    found = check_health([rows[0], rows[1] | latest, {"step": 2}], {}).values()
    assert all(part in text for part, text in zip(told, found, strict=True))


@pytest.mark.parametrize(("rule", "advice"), [("==", "easier"), ("!=", "harder")])
def test_most_groups_being_filtered_says_which_way_to_move(rule, advice, capsys):
    judge_with(f"sum(response.encode()) % 14 {rule} 1")
    found = warnings_of(
        capsys, "steps=4", "sampler.samples=2", "filter.max_batches=99", "judger.cut_off=judge"
    )
    assert advice in found["filtered"]


def test_collapsing_entropy_is_told(capsys):
    judge_with("response.count('1') / 8")
    settings = ["sampler.max_tokens=8", "sampler.samples=32", "judger.cut_off=judge", "filter=none"]
    assert (
        "loss.clip_high" in warnings_of(capsys, *settings, "steps=25", "trainer.lr=2e-2")["entropy"]
    )


def test_an_engine_that_drifts_from_the_trainer_is_told(capsys, monkeypatch):
    def extend(rollout, made, own=Rollout.extend):
        own(rollout, replace(made, logprobs=made.logprobs - 0.01 * made.version**2))

    monkeypatch.setattr(Rollout, "extend", extend)
    assert list(warnings_of(capsys, "schedule=synchronous", "filter=none")) == ["mismatch"]


@pytest.mark.parametrize(
    ("engine_s", "trainer_s", "expected"),
    [(2, 0, ["trainer_idle"]), (0, 1, ["engines_idle"]), (0.7, 0.8, [])],
)
def test_the_side_that_waits_for_the_other_is_told(
    engine_s, trainer_s, expected, capsys, monkeypatch
):
    """The disaggregated loop, with both its devices in this process and slowed down."""
    interrupted = asyncio.Event()

    async def generate(engine, request, own=ServingEngine.generate):
        with suppress(TimeoutError):
            await asyncio.wait_for(interrupted.wait(), engine_s)
        return await own(engine, request)

    async def interrupt(engine, own=ServingEngine.interrupt):
        interrupted.set()
        await own(engine)
        interrupted.clear()

    async def step(trainer, batch, own=LocalTrainer.step):
        await asyncio.sleep(trainer_s)
        return await own(trainer, batch)

    monkeypatch.setattr(ServingEngine, "generate", generate)
    monkeypatch.setattr(ServingEngine, "interrupt", interrupt)
    monkeypatch.setattr(LocalTrainer, "step", step)
    monkeypatch.setattr("xdapo.resources.hardware.usable_cores", lambda: 2)
    monkeypatch.setattr(
        "xdapo.orchestrator.setup.place", lambda *a: replace(place(*a), on_ray=False)
    )
    found = warnings_of(capsys, *APART, "steps=4", "filter=none", "sampler.max_tokens=4")
    assert [name for name in found if name.endswith("idle")] == expected


def named_in_advice(name, overrides):
    """The settings that the warning names, when all is wrong with a run of that config."""
    bad = {"rollout/cut_off": 1, "rollout/no_answer": 1, "rollout/groups_judged": 9}
    bad |= {"time/step_s": 10, "time/rollout_s": 9 if name == "trainer_idle" else 1}
    rows = [
        bad
        | {"tokens/generated": n, "tokens/expired": n}
        | {"train/entropy": 0.1**n, "mismatch/fresh_abs_mean": 10**n}
        for n in range(4)
    ]
    settings = flatten_settings(as_json(load_experiment(Path("tiny.py"), overrides).model_dump()))
    text = check_health(rows, settings).get(name, "")
    return " ".join(re.findall(r"[a-z]+(?:[.=][a-z_]\w+)+", text))


@pytest.mark.parametrize(
    ("name", "overrides", "named"),
    [
        ("cut_off", [], "sampler.max_tokens overlong.penalty"),
        ("cut_off", ["overlong=none"], "sampler.max_tokens overlong.buffer_tokens"),
        ("no_answer", [], "data.template"),
        ("no_answer", ["judger=strict", "judger.after=X"], "data.template judger.after"),
        ("no_answer", ["judger=math"], "data.template judger.extract=last_number"),
        ("no_answer", ["judger=math", "judger.extract=last_number"], "data.template"),
        ("filtered", [], "data.train sampler.samples filter.rest=true"),
        ("filtered", ["filter.metric=format"], "filter.metric sampler.samples filter.rest=true"),
        ("filtered", ["filter=none"], ""),
        ("expired", [], "schedule.oversample schedule.max_staleness"),
        ("expired", ["schedule.oversample=0"], "schedule.max_staleness"),
        ("expired", ["schedule=synchronous"], "schedule=colocated"),
        ("entropy", [], "trainer.lr loss.entropy_coef loss.clip_high"),
        ("entropy", ["trainer.updates=1"], "trainer.lr loss.entropy_coef"),
        ("mismatch", [], "trainer.lr"),
        ("mismatch", ["loss.tis_cap=none"], "trainer.lr loss.tis_cap"),
        ("mismatch", ["resources.device=cuda"], "trainer.lr model.dtype=float32"),
        ("trainer_idle", [], ""),
        ("trainer_idle", APART, "schedule=colocated"),
        ("trainer_idle", [*APART, "resources.nodes=4"], "schedule.trainers"),
        ("engines_idle", [], ""),
        ("engines_idle", [*APART, "resources.nodes=2"], "schedule.trainers"),
        (
            "engines_idle",
            [*APART, "resources.nodes=2", "schedule.trainers=3"],
            "schedule=colocated",
        ),
        (
            "engines_idle",
            [*APART, "schedule.oversample=0"],
            "schedule.oversample schedule=colocated",
        ),
    ],
)
def test_advice_names_only_what_this_config_could_change(name, overrides, named):
    assert named_in_advice(name, overrides) == named

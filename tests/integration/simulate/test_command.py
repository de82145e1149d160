"""`xdapo simulate`, and its calibration from a run."""

import json
from pathlib import Path

import pytest
from project import CONFIGS, lines, train

from xdapo.cli import run_command


def test_the_command_says_that_it_simulates_and_takes_a_runs_responses_and_costs(project, capsys):
    assert train("evaluator=none", "schedule=synchronous") == 0
    like = ["simulate", "tiny.py", "--like", "runs/tiny"]
    assert run_command(like) == 0
    assert capsys.readouterr().out.startswith("Simulated, not measured")
    assert run_command([*like, "--json", "--cost", "update_s=9", "sampler.max_tokens=5"]) == 0
    report, last = json.loads(capsys.readouterr().out), lines("metrics.jsonl")[-1]
    assert report["simulated"] and report["mean_tokens"] <= 5 and report["step_s"] > 18
    assert report["costs"]["decode_s"] == last["cost/decode_s"]
    assert sum(value or 0 for key, value in last.items() if key.startswith("cost/")) > 0
    assert run_command([*like, "sampler.max_tokens=40"]) == 0
    assert "so none is longer" in capsys.readouterr().err
    stored = Path("runs/tiny/config.json")
    for size in ("full", "small"):
        stored.write_text(json.dumps(json.loads(stored.read_text()) | {"size": f"{size} size"}))
        config = str(CONFIGS / "dapo_math_async.py")
        assert run_command(["simulate", config, *like[2:], "--steps=1", "sampler.prompts=16"]) == 0
        assert f"{size} size" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--like", "nowhere"], "nowhere holds no finished step"),
        (["--cost", "decod_s=1"], "did you mean 'decode_s'"),
        (["--cost", "decode_s"], "valid number"),
        (["--steps", "0"], "at least 1"),
        (["--pass-rates", "0", "nan"], "two positive numbers"),
        (["--epochs", "3"], "no effect without filter.rest=true"),
        (["--epochs", "1", "filter.rest=true"], "--epochs at least 2"),
        (["--problems", "9999999", "filter.rest=true"], "is above 20,000,000"),
        (["schedule=disaggregated", "schedule.trainers=8"], "needs 8 devices to train"),
    ],
)
def test_bad_input_is_refused(arguments, cause, capsys):
    assert run_command(["simulate", str(CONFIGS / "dapo_math_async.py"), *arguments]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("beta", "least", "most"), [(("0.1", "0.3"), 1.6, 1.8), (("3", "3"), 1 / 1.02, 1.05)]
)
def test_resting_saves_where_pass_rates_are_extreme_and_costs_little_elsewhere(
    beta, least, most, project, capsys
):
    options = ["filter.rest=true", "sampler.samples=8", "sampler.prompts=64", "overlong=none"]
    options += ["sampler.max_tokens=30000", "trainer.pack_tokens=32768"]
    command = ["simulate", "tiny.py", "--json", "--steps=1", "--pass-rates", *beta]
    assert run_command([*command, *options]) == 0
    assert least <= json.loads(capsys.readouterr().out)["rest_saving"] <= most

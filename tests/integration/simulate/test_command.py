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
        (["schedule=disaggregated", "schedule.trainers=8"], "needs 8 devices to train"),
    ],
)
def test_bad_input_is_refused(arguments, cause, capsys):
    assert run_command(["simulate", str(CONFIGS / "dapo_math_async.py"), *arguments]) == 2
    assert cause in capsys.readouterr().err

"""Resting in whole runs: its metrics, its end, a resume, and the next run's start."""

import json
import shutil
from collections import defaultdict
from pathlib import Path

import pytest
from project import judge_with, lines, train, weights

from xdapo.cli import run_command

REST = ["filter.rest=true", "evaluator=none", "data.limit=24", "sampler.max_tokens=6"]


@pytest.fixture(autouse=True)
def easy_hard_and_mixed_problems(project):
    judge_with("(True, False, len(response.encode()) % 2 == 0)[int(answer) % 3]")


@pytest.mark.parametrize("schedule", ["synchronous", "colocated"])
def test_an_epoch_gives_each_problem_one_turn_and_the_metrics_count_those_rested(schedule):
    assert train(*REST, f"schedule={schedule}", "steps=none", "epochs=8") == 0
    rows, samples = lines("metrics.jsonl"), lines("samples/step-*")
    numbers = {sample["group"] for sample in samples if sample["fate"] != "expired"}
    assert set(range(24)) <= numbers <= set(range(8 * 24)) and len(numbers) < 0.7 * 8 * 24
    assert 8 * 24 - 24 < len(numbers) + sum(row["rollout/rested"] for row in rows) <= 8 * 24
    assert rows[0]["rollout/rest_saving"] == pytest.approx(1)
    assert max(row["rollout/rest_saving"] or 0 for row in rows) > 1.5


@pytest.mark.parametrize("adaptive", [[], ["curriculum.widen_steps=3", "temperature_control={}"]])
def test_the_streaks_survive_a_checkpoint_and_a_replay(adaptive):
    def settled(folder):  # how many spare groups expire depends on timing
        return [sample for sample in lines("samples/*", folder) if sample["fate"] != "expired"]

    options = [*REST, "schedule=synchronous", "checkpoint.every=4", *adaptive]
    assert train(*options, "steps=10", "work_dir=unbroken") == 0
    assert train(*options, "steps=7") == 0
    shutil.rmtree("runs/tiny/checkpoints/step-7")
    assert train(*options, "steps=10") == 0
    assert settled("runs/tiny") == settled("unbroken")
    assert (weights("runs/tiny/hf/final") - weights("unbroken/hf/final")).abs().max() < 1e-4
    ours, theirs = lines("metrics.jsonl"), lines("metrics.jsonl", "unbroken")
    for key in ("rollout/rested", "rollout/accuracy"):
        assert [row[key] for row in ours] == [row[key] for row in theirs]
    assert sum(row["rollout/rested"] for row in ours[7:]) > 0


def test_the_next_run_starts_from_the_pass_rates_of_the_last(capsys):
    assert train(*REST, "filter.rest=false", "steps=none", "epochs=2", "schedule=synchronous") == 0
    marks = defaultdict(list)
    for sample in lines("samples/step-*"):
        if sample["fate"] in ("trained", "filtered"):
            marks[sample["gold"]].append(sample["correct"])
    capsys.readouterr()
    assert run_command(["data", "data.jsonl", "--pass-rates", "runs/tiny"]) == 0
    Path("rated.jsonl").write_text(capsys.readouterr().out)
    rows = lines("rated.jsonl", ".")
    rated = {
        str(r["answer"]): (r["pass_rate"], r["pass_rate_attempts"])
        for r in rows
        if "pass_rate" in r
    }
    assert rated == {gold: (sum(own) / len(own), len(own)) for gold, own in marks.items()}
    assert [row["question"] for row in rows] == [r["question"] for r in lines("data.jsonl", ".")]

    assert train(*REST, "data.train=rated.jsonl", "steps=1", "work_dir=next") == 0
    assert lines("metrics.jsonl", "next")[0]["rollout/rested"] > 0
    assert run_command(["simulate", "tiny.py", "--like", "runs/tiny", "--json", *REST]) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["rest_saving"] > 1.1

    assert run_command(["data", "demo", "--pass-rates", "runs/tiny"]) == 2
    assert "drew none of the problems" in capsys.readouterr().err
    assert run_command(["data", "data.jsonl", "--pass-rates", "nowhere"]) == 2
    assert "holds no training sample" in capsys.readouterr().err

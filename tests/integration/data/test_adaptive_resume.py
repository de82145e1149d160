"""A run with every adaptive part on resumes as if it had never stopped."""

import shutil

import pytest
from project import lines, train, weights


@pytest.mark.parametrize(
    "learner",
    [
        ["loss.advantage=batch"],
        ["loss.critic.lr=0.01"],
        ["loss.advantage=batch", "model.lora.rank=2", "model.dtype=bfloat16"],
    ],
    ids=["batch", "critic", "lora"],
)
def test_all_state_survives_a_checkpoint_and_a_replay(learner, project):
    options = ["schedule=synchronous", "evaluator=none", "filter=none", "data.limit=10", *learner]
    options += ["temperature_control={}", "augmentation={}", "curriculum.widen_steps=9"]
    options += ["progress_bonus=0.2", "loss.kl_coef=0.1", "checkpoint.every=3"]
    assert train(*options, "steps=7", "work_dir=unbroken") == 0
    assert train(*options, "steps=5") == 0
    shutil.rmtree("runs/tiny/checkpoints/step-5")
    assert train(*options, "steps=7") == 0
    assert lines("samples/*") == (samples := lines("samples/*", "unbroken"))
    assert (weights("runs/tiny/hf/final") - weights("unbroken/hf/final")).abs().max() < 1e-6
    assert any("progress" in sample["parts"] for sample in samples)
    assert len({sample["problem_id"] for sample in samples}) < len({s["problem"] for s in samples})
    rows = lines("metrics.jsonl")
    for key in ("adaptive/temperature", "adaptive/open_share", "train/kl"):
        assert [row[key] for row in rows] == [
            row[key] for row in lines("metrics.jsonl", "unbroken")
        ]
        assert rows[0][key] < rows[-1][key]
    assert max(row["mismatch/abs_mean"] for row in rows) < (
        0.05 if "model.lora.rank=2" in learner else 1e-4
    )

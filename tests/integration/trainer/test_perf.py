"""A run's metrics of speed and memory, and its profile."""

import gzip
import json
from pathlib import Path

from project import lines, train


def test_a_run_reports_them_and_profiles_the_step_that_it_is_asked_to(project):
    assert train("trainer.profile_step=2") == 0
    for row in (row for row in lines("metrics.jsonl") if "train/tokens" in row):
        assert row["perf/tokens_per_s"] >= row["train/tokens"] / row["time/train_s"] > 0
        assert row["perf/mfu"] is None and 0.1 < row["perf/peak_memory_gb"] < 100
    [trace] = Path("runs/tiny/logs").glob("profile-*")
    assert trace.name == "profile-step-2.json.gz"
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    assert "aten::_fused_adamw_" in {event.get("name") for event in events}

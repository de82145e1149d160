"""The trainer's count of its own work, its metrics of speed and memory, and its profile."""

import gzip
import json
from pathlib import Path

import pytest
import torch
from project import lines, train
from tiny import make_group, make_model, make_rollout, one_update
from torch.utils.flop_counter import FlopCounterMode

from xdapo.trainer.packing import fill_packs
from xdapo.trainer.perf import FlopCounter, peak_flops
from xdapo.trainer.stats import StepStats, step_metrics


@pytest.mark.parametrize(
    ("name", "windows"),
    [
        ("llama", [99, 99]),
        ("mistral_sliding", [4, 4]),
        ("qwen3_mixed_sliding", [5, 99]),
        ("qwen3_moe", [99, 99]),
    ],
)
def test_flops_are_torchs_count_of_the_products_plus_causal_attention(name, windows):
    model = make_model(name, experts_implementation="eager")
    rollouts = [make_rollout([7] * 9, 1.0), make_rollout([8] * 4, 0.0)]
    [pack] = fill_packs(one_update([make_group(rollouts, prompt=(1, 2, 3))]).samples, 100)
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(pack.tokens)[None]).logits.sum().backward()
    by_operator = counter.get_flop_counts()["Global"]
    products = sum(by_operator.get(op, 0) for op in (torch.ops.aten.mm, torch.ops.aten.addmm))
    contexts = [1, 2, 3, *range(4, 12), *range(4, 7)]
    pairs = sum(min(context, window) for context in contexts for window in windows)
    assert FlopCounter(model).count(pack) == products + 12 * 32 * pairs


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989e12),
        ("NVIDIA H100 PCIe", 756e12),
        ("NVIDIA A100-SXM4-80GB", 312e12),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", None),
        ("NVIDIA L40", None),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_a_card_is_rated_by_its_name_or_not_at_all(name, tflops, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
    assert peak_flops(torch.device("cuda"), torch.bfloat16) == tflops


def test_rates_count_all_ranks_and_the_slowest_ones_time():
    per_rank = [StepStats(), StepStats()]
    vars(per_rank[0]).update(tokens=300, flops=600.0, seconds=1.0, peak_flops=1e3, peak_bytes=5e9)
    vars(per_rank[1]).update(tokens=100, flops=200.0, seconds=2.0, peak_flops=1e3, peak_bytes=3e9)
    perf = {key: value for key, value in step_metrics(per_rank).items() if key.startswith("perf/")}
    assert perf == {"perf/tokens_per_s": 200, "perf/mfu": 0.2, "perf/peak_memory_gb": 5}


def test_a_run_reports_them_and_profiles_the_step_that_it_is_asked_to(project):
    assert train("trainer.profile_step=2") == 0
    for row in (row for row in lines("metrics.jsonl") if "train/tokens" in row):
        assert row["perf/tokens_per_s"] >= row["train/tokens"] / row["time/train_s"] > 0
        assert row["perf/mfu"] is None and 0.1 < row["perf/peak_memory_gb"] < 100
    [trace] = Path("runs/tiny/logs").glob("profile-*")
    assert trace.name == "profile-step-2.json.gz"
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    assert "aten::_fused_adamw_" in {event.get("name") for event in events}

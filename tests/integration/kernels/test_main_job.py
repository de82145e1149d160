"""The one-GPU recipe trains through the fused kernels, with a tiny model and a small batch."""

import os
from collections import Counter
from pathlib import Path

import pytest
import torch
from project import CONFIGS, lines, train, weights
from tiny import save_model

from xdapo.kernels import selection
from xdapo.kernels.cuda import layers

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("project")]

# A random model solves nothing, so a stand-in gives the reward.
CONFIG = f"""
import runpy

def is_even(response, answer):
    return sum(response.encode()) % 2 == 0

recipe = runpy.run_path({str(CONFIGS / "dapo_math_one_gpu.py")!r})["full"]
experiment = recipe.replace(judger=is_even)
"""
SMALL = "steps=2 sampler.prompts=4 sampler.samples=4 sampler.max_tokens=6 overlong.buffer_tokens=2"
SMALL += " evaluator=none model.kernels=fused model.dtype=bfloat16"


@pytest.fixture
def calls(monkeypatch):
    """Counts the calls of each fused operation, but for those of its check at start-up."""
    from xdapo.kernels.cuda import head, paged_attention

    counts, check_kernel = Counter(), selection.check_kernel

    def count(module, name):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *x: counts.update([name]) or function(*x))

    def check(*arguments):
        result = check_kernel(*arguments)
        counts.clear()
        return result

    for name in ("rms_norm", "rotary", "swiglu"):
        count(layers, name)
    count(head, "_into_gradient")
    count(paged_attention, "paged_attention")
    monkeypatch.setattr(selection, "check_kernel", check)
    return counts


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_one_gpu_recipe_trains_through_the_fused_kernels(device, calls, monkeypatch, capsys):
    """It reads DAPO-Math-17k if XDAPO_TEST_DATA has it, and otherwise made-up sums."""
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton does not interpret its kernels beside a GPU")
    if folder := os.environ.get("XDAPO_TEST_DATA"):
        monkeypatch.setenv("DATA_PATH", f"{folder}/dapo_math_17k.parquet")
    # The interpreter is slow, so responses must end soon.
    monkeypatch.setenv("MODEL_PATH", save_model("model", eos_bias=3, max_position_embeddings=2048))
    Path("main.py").write_text(CONFIG)
    place = f"resources.device={device}", "engine=embedded"
    assert train(*SMALL.split(), *place, config="main.py") == 0

    notices = capsys.readouterr().err
    assert "slower" not in notices and "without fused kernels" not in notices
    assert len(calls) == 5 and calls["paged_attention"] > 10
    rows = lines("metrics.jsonl", "runs/dapo_math_one_gpu")
    assert [row["train/updates"] for row in rows] == [4, 4]
    assert all(row["train/grad_norm"] > 0 and row["perf/tokens_per_s"] > 0 for row in rows)
    assert rows[0]["mismatch/fresh_abs_mean"] < 0.05
    assert not weights("runs/dapo_math_one_gpu/hf/final").equal(weights("model"))

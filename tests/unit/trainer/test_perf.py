"""The count of a pack's FLOPs, and the rated FLOP/s of a GPU."""

import pytest
import torch
from tiny import make_group, make_model, make_rollout, one_update
from torch.utils.flop_counter import FlopCounterMode

from xdapo.trainer.packing import fill_packs
from xdapo.trainer.perf import FlopCounter, peak_flops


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

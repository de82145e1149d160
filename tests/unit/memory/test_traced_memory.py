"""The memory estimate against traces of the real trainer at full size, on fake CUDA tensors.

docs/gpu.md has the method. A change to what the trainer holds needs a new trace.
"""

import pytest
import torch
from full_size import full_config

from xdapo import config as c
from xdapo.memory.shape import ModelShape
from xdapo.memory.trainer import TrainerMemory

# The model; its FSDP ranks, if any; offload_optimizer; checkpointed_layers; fused kernels; and
# the traced GB at the peak of training, and while scoring the probe after a weight sync.
TRACED = [
    ("Qwen2.5-1.5B", None, False, None, True, 34.6, None),
    ("Qwen2.5-1.5B", None, False, None, False, 35.6, None),
    ("Qwen2.5-1.5B", None, False, 12, True, 68.5, None),
    ("Qwen2.5-1.5B", 1, False, None, True, 32.1, 19.5),
    ("Qwen3-8B", 3, False, None, True, 64.3, 38.5),
    ("Qwen3-8B", 8, False, None, True, 37.0, 18.0),
    ("Qwen3-8B", 8, True, 26, True, 65.8, 9.8),
    ("Qwen3-30B-A3B", 8, True, None, True, 49.2, 20.2),
    ("Qwen3-30B-A3B", 8, True, 43, True, 61.0, 20.2),
    ("Qwen2.5-32B", 8, True, None, True, 73.4, 24.6),
    ("Qwen2.5-32B", 16, True, None, True, 57.0, 16.4),
    ("Qwen2.5-32B", 16, True, 62, True, 62.6, 16.4),
    ("Qwen2.5-32B", 128, False, 60, True, 64.5, 11.3),
]


@pytest.mark.parametrize(("model", "ranks", "offload", "layers", "fused", "peak", "probe"), TRACED)
def test_the_estimate_is_at_most_15_percent_above_the_trace_and_never_below(
    model, ranks, offload, layers, fused, peak, probe
):
    memory = TrainerMemory(
        shape=ModelShape.from_config(full_config(model)),
        trainer=c.Trainer(pack_tokens=32768, offload_optimizer=offload, checkpointed_layers=layers),
        loss=c.PolicyLoss(chunk_tokens=512),
        dtype=torch.bfloat16,
        fused=fused,
        fsdp_ranks=ranks,
    )
    assert peak <= sum(memory.training().values()) / 1e9 <= 1.15 * peak
    if probe:
        assert (memory.at_rest() + memory.probe()) / 1e9 == pytest.approx(probe, rel=0.02)

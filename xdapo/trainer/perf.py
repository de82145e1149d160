"""Measures a training step: its arithmetic, its time, its peak memory, and a profiler's trace."""

import logging
import resource
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile
from transformers import PreTrainedModel

from xdapo.model.backbone import key_shape, largest_size, layer_configs
from xdapo.model.routing import expert_blocks
from xdapo.trainer.packing import Pack

# NVIDIA's figures for dense bf16, in TFLOP/s. The first entry whose words are all in a name counts.
_PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
    "RTX 4090": 165,
}

log = logging.getLogger(__name__)


def peak_flops(device: torch.device, dtype: torch.dtype) -> float | None:
    """Returns the card's rated FLOP/s, or None where that is not known."""
    if device.type != "cuda" or dtype != torch.bfloat16:
        return None
    words = set(torch.cuda.get_device_name(device).replace("-", " ").split())
    if words & {"MIG", "Laptop"}:  # a part of a card, or a smaller chip of the same name
        return None
    for name, tflops in _PEAK_TFLOPS.items():
        if set(name.split()) <= words:
            return tflops * 1e12
    return None


class FlopCounter:
    """Counts a pack's forward and backward pass as 6N plus causal attention, with no recomputation.

    N is the weights that a token is multiplied by. A frozen one counts 4, as it has no gradient.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        config = model.config.get_text_config()
        # The fraction of each weight that one token is multiplied by.
        used = {weight: 1.0 for weight in model.parameters() if weight.ndim > 1}
        used[model.get_input_embeddings().weight] = 0.0  # a look-up, unless the head is tied to it
        used[model.get_output_embeddings().weight] = 1.0
        active = largest_size(config, "num_experts_per_tok") or 1
        for block in expert_blocks(model).values():
            fraction = active / block.experts.num_experts
            used |= dict.fromkeys(block.experts.parameters(), fraction)
        self._per_token = sum(
            weight.numel() * fraction * (6 if weight.requires_grad else 4)
            for weight, fraction in used.items()
        )

        self._per_pair: Counter[int | None] = Counter()  # of a query and a key, by sliding window
        if largest_size(config, "num_attention_heads"):
            layers = layer_configs(config)
            kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(layers)
            for layer, kind in zip(layers, kinds, strict=False):
                if kind != "linear_attention":
                    width = largest_size(layer, "num_attention_heads") * key_shape(layer)[1]
                    window = largest_size(layer, "sliding_window") or None
                    self._per_pair[window if kind == "sliding_attention" else None] += 12 * width

    def count(self, pack: Pack) -> float:
        """Returns the FLOPs of a pack, in which each prompt is run once."""
        prompts = {sample.prompt_key: len(sample.prompt) for sample in pack.samples}
        spans = [(0, length) for length in prompts.values()]
        spans += [(len(s.prompt), len(s.prompt) + len(s.rollout.ids) - 1) for s in pack.samples]
        return pack.tokens * self._per_token + sum(
            flops * (_pairs(stop, window) - _pairs(start, window))
            for window, flops in self._per_pair.items()
            for start, stop in spans
        )


def _pairs(tokens: int, window: int | None) -> int:
    """Returns how many keys the first `tokens` tokens of a sequence see in all."""
    beyond = 0 if window is None else max(tokens - window, 0)
    return (tokens * (tokens + 1) - beyond * (beyond + 1)) // 2


def peak_memory(device: torch.device) -> int:
    """Returns the most bytes held: by a GPU's tensors since the last reset, else by the process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


@contextmanager
def profiled(path: Path, device: torch.device) -> Iterator[None]:
    """Writes a trace of the block, which Perfetto and Chrome open."""
    activities = [ProfilerActivity.CPU]
    if device.type == "cuda":
        activities.append(ProfilerActivity.CUDA)
    with profile(activities=activities) as profiler:
        yield
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        profiler.export_chrome_trace(str(path))
    except OSError as error:  # the step itself is done, and must not be lost
        log.warning("could not write the profile %s: %s", path, error)
    else:
        log.info("wrote the profile %s", path)

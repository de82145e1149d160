"""W8A8: int8 weights with a scale for each output, and int8 inputs with one for each token."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from xdapo.model.backbone import inner_linear_layers

_LEAST_CUDA_ROWS = 17  # of torch._int_mm

# The same scheme, in the compressed-tensors format that vLLM reads.
_INT8 = {"num_bits": 8, "type": "int", "symmetric": True}
VLLM_FORMAT = {
    "quant_method": "compressed-tensors",
    "format": "int-quantized",
    "ignore": ["lm_head"],
    "config_groups": {
        "all": {
            "targets": ["Linear"],
            "weights": {**_INT8, "strategy": "channel", "dynamic": False},
            "input_activations": {**_INT8, "strategy": "token", "dynamic": True},
        }
    },
}


def quantize(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The int8 values, and the fp32 scale of each row as a column."""
    rows = rows.float()
    scales = rows.abs().amax(1, keepdim=True).div_(127).clamp_(min=1e-30)
    return rows.div(scales).round_().to(torch.int8), scales


class Int8Linear(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.bias = layer.bias
        self.load(layer.weight.detach())

    def load(self, weight: Tensor) -> None:
        self._values, self._scales = quantize(weight)

    def forward(self, x: Tensor) -> Tensor:
        values, scales = quantize(x.reshape(-1, x.shape[-1]))
        if x.is_cuda and (missing := _LEAST_CUDA_ROWS - len(values)) > 0:
            values = nn.functional.pad(values, (0, 0, 0, missing))
        output = _multiply(values, self._values.T)[: len(scales)] * scales
        output *= self._scales.T
        if self.bias is not None:
            output += self.bias
        return output.to(x.dtype).view(*x.shape[:-1], -1)


def _multiply(a: Tensor, b: Tensor) -> Tensor:
    if a.is_cuda or _cpu_sums_are_exact():
        return torch._int_mm(a, b)
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        return torch._int_mm(a, b)


@cache
def _cpu_sums_are_exact() -> bool:
    """Without VNNI, oneDNN's 16-bit partial sums saturate."""
    largest = torch.full((64, 64), 127, dtype=torch.int8)
    largest[1::2] = -127
    return torch._int_mm(largest, largest.T).equal(largest.int() @ largest.T.int())


def quantize_layers(model: Any) -> dict[str, Int8Linear]:
    """In place. Returns the new layers by their weight's name. The head stays as it is."""
    layers = {}
    for name, layer in inner_linear_layers(model).items():
        layers[f"{name}.weight"] = quantized = Int8Linear(layer)
        model.set_submodule(name, quantized)
    return layers

"""W8A8 quantization: int8 weights with a scale per output, and int8 inputs with one per token."""

from functools import cache

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from xdapo.model.backbone import inner_linear_layers

_MIN_CUDA_ROWS = 17  # torch._int_mm refuses fewer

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
    """Returns a matrix as int8, and the fp32 scale of each of its rows, [rows, 1]."""
    rows = rows.float()
    scales = rows.abs().amax(1, keepdim=True).div_(127).clamp_(min=1e-30)
    return rows.div(scales).round_().to(torch.int8), scales


class Int8Linear(nn.Module):
    """Stands in for a linear layer. It stores int8 weights, and quantizes each input."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.bias = layer.bias
        self.set_weight(layer.weight.detach())

    def set_weight(self, weight: Tensor) -> None:
        self._values, self._scales = quantize(weight)

    def forward(self, x: Tensor) -> Tensor:
        values, scales = quantize(x.reshape(-1, x.shape[-1]))
        if x.is_cuda and (missing := _MIN_CUDA_ROWS - len(values)) > 0:
            values = nn.functional.pad(values, (0, 0, 0, missing))
        output = _int8_matmul(values, self._values.T)[: len(scales)] * scales
        output *= self._scales.T
        if self.bias is not None:
            output += self.bias
        return output.to(x.dtype).view(*x.shape[:-1], -1)


def _int8_matmul(a: Tensor, b: Tensor) -> Tensor:
    if a.is_cuda or _cpu_sums_are_exact():
        return torch._int_mm(a, b)
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        return torch._int_mm(a, b)


@cache
def _cpu_sums_are_exact() -> bool:
    """Returns whether oneDNN's int8 products are exact. Without VNNI, its 16-bit sums saturate."""
    largest = torch.full((64, 64), 127, dtype=torch.int8)
    largest[1::2] = -127
    return torch._int_mm(largest, largest.T).equal(largest.int() @ largest.T.int())


def quantize_layers(model: PreTrainedModel) -> dict[str, Int8Linear]:
    """Replaces the linear layers inside the decoder layers with int8 ones. The head stays.

    Returns the new layers, by the name of the weight that each stands for.
    """
    layers = {}
    for name, layer in inner_linear_layers(model).items():
        layers[f"{name}.weight"] = quantized = Int8Linear(layer)
        model.set_submodule(name, quantized)
    return layers

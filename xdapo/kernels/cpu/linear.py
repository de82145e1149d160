"""Linear layers through oneDNN on a CPU. Torch's choice, MKL, can take twice as long on AMD's."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor, nn

_TYPICAL_ROWS = 64  # of an engine's step
_CPU_INFO = Path("/proc/cpuinfo")


def fast_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes `linear` with the faster library for this CPU. It has no gradient."""
    if benefits_from_onednn(weight) and x.numel() and not _mkl_is_fast():
        # Torch copies a transposed matrix on one thread, but a stack of them on all.
        return _onednn_linear(weight, bias, x[None].contiguous().view(x.shape))
    return nn.functional.linear(x, weight, bias)


def prepacked_linear(*layers: nn.Linear) -> Callable[[Tensor], Tensor]:
    """Returns a function that computes these layers' outputs side by side.

    It holds a copy of their weights in oneDNN's own layout. An ordinary product makes that layout
    anew at each call, and with few rows that is most of its work.
    """
    weight: Tensor = layers[0].weight
    bias: Tensor | None = layers[0].bias
    if len(layers) > 1:
        weight = torch.cat([layer.weight for layer in layers])
        bias = None if bias is None else torch.cat([layer.bias for layer in layers])
    weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _TYPICAL_ROWS)
    return partial(_onednn_linear, weight, bias)


def can_prepack(layer: nn.Linear) -> bool:
    return layer.weight.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()


def unmodified_linears(model: nn.Module) -> list[nn.Linear]:
    """Returns the `nn.Linear` layers on a CPU that oneDNN can stand in for.

    Subclasses and patched layers are left out, since they may compute something else.
    """
    if not torch.backends.mkldnn.is_available():
        return []
    layers = (layer for layer in model.modules() if type(layer) is nn.Linear)
    return [layer for layer in layers if layer.weight.is_cpu and "forward" not in vars(layer)]


def benefits_from_onednn(weight: Tensor) -> bool:
    """Returns whether a weight is fp32 on a CPU with oneDNN. Torch already uses that for bf16."""
    return weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available()


def _onednn_linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return output


@cache
def _mkl_is_fast() -> bool:
    """Returns whether MKL runs on an Intel CPU.

    It goes by the vendor and not by a timing, so that a machine always rounds the same way.
    """
    is_intel = _CPU_INFO.exists() and b"GenuineIntel" in _CPU_INFO.read_bytes()
    return is_intel and bool(torch.backends.mkl.is_available())

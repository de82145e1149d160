"""Linear layers through oneDNN on a CPU. Torch's choice, MKL, can take twice as long on AMD's."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor, nn

_USUAL_ROWS = 64  # of an engine's step
_CPU_INFO = Path("/proc/cpuinfo")


def fast_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear` with no gradient."""
    if gains(weight) and x.numel() and not _mkl_is_fast():
        # Torch copies a transposed matrix on one thread, but a stack of them on all.
        return _through_onednn(weight, bias, x[None].contiguous().view(x.shape))
    return nn.functional.linear(x, weight, bias)


def packed(*layers: nn.Linear) -> Callable[[Tensor], Tensor]:
    """Their outputs side by side, from a copy of their weights in oneDNN's own layout.

    A plain product makes that layout anew at each call, and with few rows that is most of its work.
    """
    weight: Tensor = layers[0].weight
    bias: Tensor | None = layers[0].bias
    if len(layers) > 1:
        weight = torch.cat([layer.weight for layer in layers])
        bias = None if bias is None else torch.cat([layer.bias for layer in layers])
    weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _USUAL_ROWS)
    return partial(_through_onednn, weight, bias)


def can_pack(layer: nn.Linear) -> bool:
    return layer.weight.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()


def plain_layers(model: nn.Module) -> list[nn.Linear]:
    """Not subclasses or wrapped layers, which compute something of their own."""
    if not torch.backends.mkldnn.is_available():
        return []
    layers = (layer for layer in model.modules() if type(layer) is nn.Linear)
    return [layer for layer in layers if layer.weight.is_cpu and "forward" not in vars(layer)]


def gains(weight: Tensor) -> bool:
    """Torch already gives bf16 to oneDNN."""
    return weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available()


def _through_onednn(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return output


@cache
def _mkl_is_fast() -> bool:
    """By the maker, not by a timing, so that a machine always rounds the same way."""
    is_intel = _CPU_INFO.exists() and b"GenuineIntel" in _CPU_INFO.read_bytes()
    return is_intel and bool(torch.backends.mkl.is_available())

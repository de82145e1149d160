"""Linear layers through oneDNN on a CPU, where torch's choice, MKL, can take twice as long."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

Forwards = dict[nn.Module, Callable[[Tensor], Tensor]]

_USUAL_ROWS = 64  # of an engine's step


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear` with no gradient."""
    if gains(weight) and x.numel():
        # Torch copies a transposed matrix on one thread, but a stack of them on all.
        return _through_onednn(weight, bias, x[None].contiguous().view(x.shape))
    return nn.functional.linear(x, weight, bias)


def for_generating(model: nn.Module) -> Forwards:
    """With a copy of the weights in oneDNN's own layout, which is stale once they change.

    A plain product makes that layout anew at each call, and with few rows that is most of its work.
    """
    return {
        layer: partial(_through_onednn, _pack(layer.weight), layer.bias)
        for layer in plain_layers(model)
        if layer.weight.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    }


@contextmanager
def using(forwards: Forwards) -> Iterator[None]:
    for layer, forward in forwards.items():
        vars(layer)["forward"] = forward
    try:
        yield
    finally:
        for layer in forwards:
            del vars(layer)["forward"]


def plain_layers(model: nn.Module) -> list[nn.Linear]:
    """Not subclasses or wrapped layers, which compute something of their own."""
    if not torch.backends.mkldnn.is_available():
        return []
    layers = (layer for layer in model.modules() if type(layer) is nn.Linear)
    return [layer for layer in layers if layer.weight.is_cpu and "forward" not in vars(layer)]


def gains(weight: Tensor) -> bool:
    """Torch already gives bf16 to oneDNN."""
    return weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available()


def _pack(weight: Tensor) -> Tensor:
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _USUAL_ROWS)
    return packed


def _through_onednn(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return output

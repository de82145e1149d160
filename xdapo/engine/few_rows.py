"""A faster matrix product for decoding on a CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn


@contextmanager
def weights_first(layers: list[nn.Linear]) -> Iterator[None]:
    """Computes W @ x.T in place of x @ W.T. MKL does that faster when x has few rows."""
    for layer in layers:
        vars(layer)["forward"] = partial(_forward, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def cpu_linear_layers(model: nn.Module) -> list[nn.Linear]:
    """Not subclasses or wrapped layers, which compute something of their own."""
    return [
        module
        for module in model.modules()
        if type(module) is nn.Linear and module.weight.is_cpu and "forward" not in vars(module)
    ]


def _forward(layer: nn.Linear, x: Tensor) -> Tensor:
    output = torch.mm(layer.weight, x.reshape(-1, x.shape[-1]).T).T.contiguous()
    if layer.bias is not None:
        output += layer.bias
    return output.view(*x.shape[:-1], -1)

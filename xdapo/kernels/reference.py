"""The reference implementations that kernels are compared with, in ordinary torch operations."""

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from xdapo.model.logprobs import score_logits


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)).to(x.dtype)


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate) * up


def experts(
    hidden: Tensor, chosen: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor
) -> Tensor:
    """Runs every expert on every token, and weights those that were not chosen by zero."""
    total = torch.zeros_like(hidden)
    for expert in range(len(down)):
        output = linear(swiglu(*linear(hidden, gate_up[expert]).chunk(2, -1)), down[expert])
        total = total + output * (weights * (chosen == expert)).sum(-1, keepdim=True)
    return total


def head(
    hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, temperatures: Tensor, _: int
) -> tuple[Tensor, Tensor]:
    """Scores all tokens at once. It ignores the kernel's last argument, the chunk size."""
    return score_logits(linear(hidden, weight, bias), targets, temperatures)


def mlp_block(x: Tensor, norm: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """Runs a norm and a gated MLP."""
    x = rms_norm(x, norm, 1e-6)
    return linear(swiglu(linear(x, gate), linear(x, up)), down)

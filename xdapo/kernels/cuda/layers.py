"""RMSNorm, rotary embeddings and SwiGLU, each fused into one pass over memory.

They compute in fp32, round once, and keep only their inputs for backward.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from xdapo.kernels.cuda.compiled import CompiledRegion


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Returns `weight * x / rms(x)` over the last dimension."""
    rows: Tensor = _RMSNorm.apply(x.reshape(-1, x.shape[-1]), weight, epsilon)
    return rows.view(x.shape)


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates heads, [tokens, heads, head size], by angles of the shape [tokens, head size]."""
    rotated: Tensor = _Rotary.apply(x, cos, sin)
    return rotated


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Returns `silu(gate) * up`."""
    width = gate.shape[-1]
    rows: Tensor = _SwiGLU.apply(gate.reshape(-1, width), up.reshape(-1, width))
    return rows.view(gate.shape)


def swiglu_gradients(d_output: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the gradients of `gate` and `up`. It is a part of compiled regions."""
    sigmoid = gate.sigmoid()
    return d_output * up * sigmoid * (1 + gate * (1 - sigmoid)), d_output * gate * sigmoid


def _inverse_rms(x: Tensor, epsilon: float) -> Tensor:
    return torch.rsqrt(x.float().square().mean(-1, keepdim=True) + epsilon)


@CompiledRegion
def _norm_forward(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return (x * _inverse_rms(x, epsilon) * weight).to(x.dtype)


@CompiledRegion
def _norm_backward(
    d_output: Tensor, x: Tensor, weight: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    scale = _inverse_rms(x, epsilon)
    normed, d_normed = x * scale, d_output.float() * weight
    d_x = (d_normed - normed * (d_normed * normed).mean(-1, keepdim=True)) * scale
    return d_x.to(x.dtype), (d_output * normed).sum(0).to(weight.dtype)


class _RMSNorm(torch.autograd.Function):
    """Joins the compiled forward and backward of `rms_norm`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Any:
        ctx.save_for_backward(x, weight)
        ctx.epsilon = epsilon
        return _norm_forward(x, weight, epsilon)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        return *_norm_backward(d_output, *ctx.saved_tensors, ctx.epsilon), None


@CompiledRegion
def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.float().chunk(2, -1)
    return (x.float() * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]).to(x.dtype)


class _Rotary(torch.autograd.Function):
    """Joins the compiled forward and backward of `rotary`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Any:
        ctx.save_for_backward(cos, sin)
        return _rotate(x, cos, sin)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _rotate(d_output, cos, -sin), None, None  # a rotation's transpose turns back


@CompiledRegion
def _swiglu_forward(gate: Tensor, up: Tensor) -> Tensor:
    return (torch.nn.functional.silu(gate.float()) * up).to(gate.dtype)


@CompiledRegion
def _swiglu_backward(d_output: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    d_gate, d_up = swiglu_gradients(d_output.float(), gate.float(), up.float())
    return d_gate.to(gate.dtype), d_up.to(up.dtype)


class _SwiGLU(torch.autograd.Function):
    """Joins the compiled forward and backward of `swiglu`."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Any:
        ctx.save_for_backward(gate, up)
        return _swiglu_forward(gate, up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> Any:
        return _swiglu_backward(d_output, *ctx.saved_tensors)

"""A mixture's experts as two grouped matrix products, with fused work between them.

Each token is copied to one row for each of its experts, and the rows are sorted by expert. No step
adds with atomics, so the result is the same on every run.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import grouped_mm, silu

from xdapo.kernels.cuda.compiled import CompiledRegion
from xdapo.kernels.cuda.layers import swiglu_gradients


def run_experts(
    hidden: Tensor, chosen: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor
) -> Tensor:
    """Returns, for each token, the weighted sum of the outputs of its chosen experts.

    `hidden` is [tokens, hidden size], and `chosen` and `weights` are [tokens, top k]. `gate_up` is
    [experts, 2 * inner size, hidden size], and `down` is [experts, hidden size, inner size].
    """
    row_experts, order = chosen.flatten().sort(stable=True)
    experts = torch.arange(len(down), device=chosen.device)
    ends = torch.searchsorted(row_experts, experts, right=True, out_int32=True)
    row_tokens, token_rows = order // chosen.shape[1], order.argsort().view(chosen.shape)

    rows = _Dispatch.apply(hidden, row_tokens, token_rows)
    projected = grouped_mm(rows, gate_up.transpose(1, 2), offs=ends)
    # The routing weight goes in before `down`, where the rows are narrower.
    inner = _WeightedSwiGLU.apply(projected, weights.reshape(-1, 1).index_select(0, order))
    outputs = grouped_mm(inner, down.transpose(1, 2), offs=ends)
    combined: Tensor = _Combine.apply(outputs, row_tokens, token_rows)
    return combined


@CompiledRegion
def _sum_rows(token_rows: Tensor, rows: Tensor) -> Tensor:
    return rows[token_rows].float().sum(1).to(rows.dtype)


class _Dispatch(torch.autograd.Function):
    """Copies each token to its rows. It is the transpose of `_Combine`."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, row_tokens: Tensor, token_rows: Tensor) -> Tensor:
        ctx.save_for_backward(token_rows)
        return hidden.index_select(0, row_tokens)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_rows: Tensor) -> tuple[Tensor | None, ...]:
        return _sum_rows(*ctx.saved_tensors, d_rows), None, None


class _Combine(torch.autograd.Function):
    """Sums each token's rows."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, row_tokens: Tensor, token_rows: Tensor) -> Any:
        ctx.save_for_backward(row_tokens)
        return _sum_rows(token_rows, rows)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        return d_output.index_select(0, *ctx.saved_tensors), None, None


@CompiledRegion
def _weighted_forward(projected: Tensor, weights: Tensor) -> Tensor:
    gate, up = projected.float().chunk(2, -1)
    return (silu(gate) * up * weights).to(projected.dtype)


@CompiledRegion
def _weighted_backward(
    d_inner: Tensor, projected: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    gate, up = projected.float().chunk(2, -1)
    halves = swiglu_gradients(d_inner.float() * weights, gate, up)
    d_weights = (d_inner * silu(gate) * up).sum(-1, keepdim=True)
    return torch.cat([half.to(projected.dtype) for half in halves], -1), d_weights.to(weights.dtype)


class _WeightedSwiGLU(torch.autograd.Function):
    """Computes each row's `silu(gate) * up`, times its routing weight."""

    @staticmethod
    def forward(ctx: Any, projected: Tensor, weights: Tensor) -> Any:
        ctx.save_for_backward(projected, weights)
        return _weighted_forward(projected, weights)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_inner: Tensor) -> Any:
        return _weighted_backward(d_inner, *ctx.saved_tensors)

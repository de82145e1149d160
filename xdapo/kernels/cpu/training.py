"""Layers for training on a CPU: the faster library's products, and less kept for backward."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from xdapo.kernels.cpu.linear import fast_linear, gains, plain_layers
from xdapo.kernels.forwards import Forwards
from xdapo.model.backbone import transformers_class

# Exactly down(act(gate(x)) * up(x)). Other classes with the same parts clamp or scale as well.
_GATED = {"LlamaMLP", "MistralMLP", "Qwen2MLP", "Qwen3MLP", "Qwen3_5MLP"}
# Exactly weight * x / rms(x). Others add one to the weight, or have a gate.
_NORMS = {"LlamaRMSNorm", "MistralRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm"}


def lean_forwards(model: nn.Module) -> Forwards:
    """Returns a faster forward for each of the model's layers that has one."""
    linears = plain_layers(model)
    forwards: Forwards = {layer: partial(_linear, layer) for layer in linears}
    trained = {layer.weight for layer in linears if layer.weight.requires_grad}
    for module in model.modules() if linears else ():
        if "forward" in vars(module):
            continue
        if type(module) is nn.Embedding and module.weight in trained:
            forwards[module] = partial(_tied_embedding, module)
        elif transformers_class(module) in _NORMS:
            forwards[module] = partial(_norm, module)
        elif _is_gated(module) and module.down_proj in linears:
            forwards[module] = partial(_gated, module)
    return forwards


def _is_gated(block: Any) -> bool:
    return transformers_class(block) in _GATED and block.config.hidden_act == "silu"


def _norm(layer: Any, x: Tensor) -> Any:
    if x.dtype == layer.weight.dtype == torch.float32:
        return Norm.apply(x, layer.weight, layer.variance_epsilon)
    return type(layer).forward(layer, x)  # which rounds as the engine does


class Norm(torch.autograd.Function):
    """It keeps no normalised copy of `x`, and makes half as many passes as autograd."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = x.square().mean(-1, keepdim=True).add_(epsilon).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scale = ctx.saved_tensors
        unit = x * scale
        along = d_output * unit
        d_x = (d_output * weight).addcmul_(unit, along @ weight[:, None], value=-1 / len(weight))
        return d_x.mul_(scale), along.sum_to_size(weight.shape), None


def _linear(layer: nn.Linear, x: Tensor) -> Tensor:
    if not gains(layer.weight):
        return nn.functional.linear(x, layer.weight, layer.bias)
    # Reshaped out here: a view made inside the function could not be changed in place.
    rows: Tensor = Linear.apply(x.reshape(-1, layer.in_features), layer.weight, layer.bias)
    return rows.view(*x.shape[:-1], layer.out_features)


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return fast_linear(x, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        return (
            fast_linear(d_output, weight.T) if for_x else None,
            fast_linear(d_output.T, x.T) if for_weight else None,
            d_output.sum(0) if for_bias else None,
        )


def _gated(block: Any, x: Tensor) -> Tensor:
    rows, down = x.reshape(-1, x.shape[-1]), block.down_proj
    gate, up = block.gate_proj(rows), block.up_proj(rows)
    output: Tensor = GatedLinear.apply(gate, up, down.weight, down.bias)
    return output.view(x.shape)


class GatedLinear(torch.autograd.Function):
    """linear(silu(gate) * up). It keeps two wide tensors for backward where autograd keeps four."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        return fast_linear(nn.functional.silu(gate).mul_(up), weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, weight = ctx.saved_tensors
        *_, for_weight, for_bias = ctx.needs_input_grad
        d_inner, opened = fast_linear(d_output, weight.T), nn.functional.silu(gate)
        d_up = d_inner * opened
        d_gate = torch.ops.aten.silu_backward(d_inner.mul_(up), gate)
        d_weight = fast_linear(d_output.T, opened.mul_(up).T) if for_weight else None
        return d_gate, d_up, d_weight, d_output.sum(0) if for_bias else None


def _tied_embedding(table: nn.Embedding, ids: Tensor) -> Tensor:
    rows: Tensor = _TiedEmbedding.apply(table.weight, ids, table.padding_idx)
    return rows


class _TiedEmbedding(torch.autograd.Function):
    """Adds its few rows to the head's gradient. Autograd would make a second table for them."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, padding: int | None) -> Tensor:
        ctx.weight, ctx.ids, ctx.padding = weight, ids, padding
        return weight[ids]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_rows: Tensor) -> tuple[None, ...]:
        learns = ctx.ids != (-1 if ctx.padding is None else ctx.padding)

        def add_rows(d_weight: Tensor) -> Tensor:
            hook.remove()
            return d_weight.index_add_(0, ctx.ids[learns], d_rows[learns])

        hook = ctx.weight.register_hook(add_rows)  # it runs once all users of the weight have
        return None, None, None

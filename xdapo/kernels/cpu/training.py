"""Layers for training on a CPU: the faster library's products, and less kept for backward."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from xdapo.kernels.cpu.linear import benefits_from_onednn, fast_linear, unmodified_linears
from xdapo.kernels.forwards import Forwards
from xdapo.model.backbone import transformers_class

# Exactly down(act(gate(x)) * up(x)). Other classes with the same parts clamp or scale as well.
_GATED = {"LlamaMLP", "MistralMLP", "Qwen2MLP", "Qwen3MLP", "Qwen3_5MLP"}
# Exactly weight * x / rms(x). Others add one to the weight, or have a gate.
_NORMS = {"LlamaRMSNorm", "MistralRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm"}


def cpu_training_forwards(model: nn.Module) -> Forwards:
    """Returns a faster forward for each of the model's layers that has one."""
    linears = unmodified_linears(model)
    if not linears:
        return {}
    forwards: Forwards = {layer: partial(_linear, layer) for layer in linears}
    trained = {layer.weight for layer in linears if layer.weight.requires_grad}
    for module in model.modules():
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
    """Computes RMSNorm with no normalised copy of `x` kept, and in half of autograd's passes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = x.square().mean(-1, keepdim=True).add_(epsilon).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scale = ctx.saved_tensors
        normed = x * scale
        products = d_output * normed
        d_x = (d_output * weight).addcmul_(
            normed, products @ weight[:, None], value=-1 / len(weight)
        )
        return d_x.mul_(scale), products.sum_to_size(weight.shape), None


def _linear(layer: nn.Linear, x: Tensor) -> Tensor:
    if not benefits_from_onednn(layer.weight):
        return nn.functional.linear(x, layer.weight, layer.bias)
    # Reshaped out here: a view made inside the function could not be changed in place.
    rows: Tensor = Linear.apply(x.reshape(-1, layer.in_features), layer.weight, layer.bias)
    return rows.view(*x.shape[:-1], layer.out_features)


class Linear(torch.autograd.Function):
    """Computes a linear layer of a matrix with `fast_linear`, in forward and in backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return fast_linear(x, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        return (
            fast_linear(d_output, weight.T) if needs_x else None,
            fast_linear(d_output.T, x.T) if needs_weight else None,
            d_output.sum(0) if needs_bias else None,
        )


def _gated(block: Any, x: Tensor) -> Tensor:
    rows, down = x.reshape(-1, x.shape[-1]), block.down_proj
    gate, up = block.gate_proj(rows), block.up_proj(rows)
    output: Tensor = GatedLinear.apply(gate, up, down.weight, down.bias)
    return output.view(x.shape)


class GatedLinear(torch.autograd.Function):
    """Computes `linear(silu(gate) * up)`, and keeps two wide tensors where autograd keeps four."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        return fast_linear(nn.functional.silu(gate).mul_(up), weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, weight = ctx.saved_tensors
        *_, needs_weight, needs_bias = ctx.needs_input_grad
        d_inner, activated = fast_linear(d_output, weight.T), nn.functional.silu(gate)
        d_up = d_inner * activated
        d_gate = torch.ops.aten.silu_backward(d_inner.mul_(up), gate)
        d_weight = fast_linear(d_output.T, activated.mul_(up).T) if needs_weight else None
        return d_gate, d_up, d_weight, d_output.sum(0) if needs_bias else None


def _tied_embedding(table: nn.Embedding, ids: Tensor) -> Tensor:
    rows: Tensor = _TiedEmbedding.apply(table.weight, ids, table.padding_idx)
    return rows


class _TiedEmbedding(torch.autograd.Function):
    """Looks up an embedding that is tied to the head.

    Backward adds its few rows to the head's gradient. Autograd would make a second table for them.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, padding: int | None) -> Tensor:
        ctx.weight, ctx.ids, ctx.padding = weight, ids, padding
        return weight[ids]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_rows: Tensor) -> tuple[None, ...]:
        not_padding = ctx.ids != (-1 if ctx.padding is None else ctx.padding)

        def add_rows(d_weight: Tensor) -> Tensor:
            hook.remove()
            return d_weight.index_add_(0, ctx.ids[not_padding], d_rows[not_padding])

        hook = ctx.weight.register_hook(add_rows)  # it runs once all users of the weight have
        return None, None, None

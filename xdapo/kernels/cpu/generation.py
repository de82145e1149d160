"""Layers for generating on a CPU: prepacked weights, and few operations between products."""

from typing import Any

import torch
from torch import Tensor, nn

from xdapo.kernels.cpu.linear import (
    benefits_from_onednn,
    can_prepack,
    prepacked_linear,
    unmodified_linears,
)
from xdapo.kernels.forwards import Forwards
from xdapo.model.backbone import Attention, decoder_layers, transformers_class

_FUSED = {"LlamaDecoderLayer", "MistralDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer"}


def cpu_generation_forwards(model: nn.Module) -> Forwards:
    """Returns faster forwards for the model's decoder layers, or else for their linear layers.

    They hold a copy of the weights, which is stale once those change.
    """
    fused = [layer for layer in decoder_layers(model) if _can_fuse(layer)]
    inner = {module for layer in fused for module in layer.modules()}
    linears = [
        layer for layer in unmodified_linears(model) if layer not in inner and can_prepack(layer)
    ]
    forwards: Forwards = {layer: prepacked_linear(layer) for layer in linears}
    return forwards | {layer: _FusedLayer(layer) for layer in fused}


def _can_fuse(layer: Any) -> bool:
    """Returns whether `_FusedLayer` computes this decoder layer.

    It does not in bf16, where it would round otherwise than the trainer.
    """
    if transformers_class(layer) not in _FUSED or layer.mlp.config.hidden_act != "silu":
        return False
    projections = [module for name, module in layer.named_modules() if name.endswith("_proj")]
    is_unmodified = unmodified_linears(layer) == projections and "forward" not in vars(layer)
    return is_unmodified and all(benefits_from_onednn(module.weight) for module in projections)


class _FusedLayer:
    """Runs a decoder layer with one product for QKV, one rotation, and the rest in place."""

    def __init__(self, layer: Any) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._layer, self._attention = layer, attention
        self._qkv_proj = prepacked_linear(attention.q_proj, attention.k_proj, attention.v_proj)
        self._o_proj = prepacked_linear(attention.o_proj)
        self._gate_proj = prepacked_linear(mlp.gate_proj)
        self._up_proj = prepacked_linear(mlp.up_proj)
        self._down_proj = prepacked_linear(mlp.down_proj)
        self._head_counts = [
            attention.config.num_attention_heads,
            attention.config.num_key_value_heads,
        ]
        self._signs = torch.tensor([-1.0, 1.0]).repeat_interleave(attention.head_dim // 2)
        kind = transformers_class(attention)
        window_holder = attention.config if kind == "MistralAttention" else attention
        # No default: the probe is too short to see a lost window, but it does see an error.
        self._window = None if kind == "LlamaAttention" else window_holder.sliding_window

    def __call__(
        self,
        hidden: Tensor,
        *,
        position_embeddings: tuple[Tensor, Tensor],
        xdapo_attention: Attention,
        **_: Any,
    ) -> Tensor:
        x, attention = hidden[0], self._attention
        heads = self._query_key_value(
            _rms_norm(self._layer.input_layernorm, x), *position_embeddings
        )
        attended = xdapo_attention(attention.layer_idx, *heads, attention.scaling, self._window)
        x = self._o_proj(attended.flatten(1)).add_(x)
        normed = _rms_norm(self._layer.post_attention_layernorm, x)
        inner = nn.functional.silu(self._gate_proj(normed), inplace=True).mul_(
            self._up_proj(normed)
        )
        return self._down_proj(inner).add_(x)[None]

    def _query_key_value(
        self, x: Tensor, cos: Tensor, sin: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the rotated queries and keys, and the values, each [tokens, heads, head size]."""
        attention, size = self._attention, self._attention.head_dim
        heads = self._qkv_proj(x).view(len(x), -1, size)
        query_key, value = heads.split_with_sizes([sum(self._head_counts), self._head_counts[1]], 1)
        if hasattr(attention, "q_norm"):
            query, key = query_key.split_with_sizes(self._head_counts, 1)
            query_key = torch.cat(
                [_rms_norm(attention.q_norm, query), _rms_norm(attention.k_norm, key)], 1
            )
        cos, sin = cos.view(-1, 1, size), sin.view(-1, 1, size) * self._signs
        rotated = (query_key * cos).addcmul_(query_key.roll(size // 2, -1), sin)
        query, key = rotated.split_with_sizes(self._head_counts, 1)
        return query, key, value


def _rms_norm(layer: Any, x: Tensor) -> Tensor:
    squares: Tensor = torch.linalg.vecdot(x, x)[..., None]
    return (x * squares.div_(x.shape[-1]).add_(layer.variance_epsilon).rsqrt_()).mul_(layer.weight)

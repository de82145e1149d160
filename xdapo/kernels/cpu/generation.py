"""Layers for generating on a CPU: packed weights, and few small operations between products."""

from typing import Any

import torch
from torch import Tensor, nn

from xdapo.kernels.cpu.linear import can_pack, gains, packed, plain_layers
from xdapo.kernels.forwards import Forwards
from xdapo.model.backbone import Attention, decoder_layers, transformers_class

_FUSED = {"LlamaDecoderLayer", "MistralDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer"}


def packed_forwards(model: nn.Module) -> Forwards:
    """Returns forwards that hold a copy of the weights, which is stale once those change."""
    fused = [layer for layer in decoder_layers(model) if _can_fuse(layer)]
    inner = {module for layer in fused for module in layer.modules()}
    alone = [layer for layer in plain_layers(model) if layer not in inner and can_pack(layer)]
    forwards: Forwards = {layer: packed(layer) for layer in alone}
    return forwards | {layer: _FusedLayer(layer) for layer in fused}


def _can_fuse(layer: Any) -> bool:
    """Not in bf16, where it would round otherwise than the trainer."""
    if transformers_class(layer) not in _FUSED or layer.mlp.config.hidden_act != "silu":
        return False
    products = [module for name, module in layer.named_modules() if name.endswith("_proj")]
    is_plain = plain_layers(layer) == products and "forward" not in vars(layer)
    return is_plain and all(gains(module.weight) for module in products)


class _FusedLayer:
    """One product for queries, keys and values, one rotation, and the rest in place."""

    def __init__(self, layer: Any) -> None:
        own, mlp = layer.self_attn, layer.mlp
        self._layer, self._own = layer, own
        self._project, self._mix = packed(own.q_proj, own.k_proj, own.v_proj), packed(own.o_proj)
        self._gate, self._up, self._down = map(packed, (mlp.gate_proj, mlp.up_proj, mlp.down_proj))
        self._heads = [own.config.num_attention_heads, own.config.num_key_value_heads]
        self._signs = torch.tensor([-1.0, 1.0]).repeat_interleave(own.head_dim // 2)
        kind = transformers_class(own)
        has_window = own.config if kind == "MistralAttention" else own
        # No default: the probe is too short to see a lost window, but it does see an error.
        self._window = None if kind == "LlamaAttention" else has_window.sliding_window

    def __call__(
        self,
        hidden: Tensor,
        *,
        position_embeddings: tuple[Tensor, Tensor],
        xdapo_attention: Attention,
        **_: Any,
    ) -> Tensor:
        x, own = hidden[0], self._own
        heads = self._heads_of(_norm(self._layer.input_layernorm, x), *position_embeddings)
        seen = xdapo_attention(own.layer_idx, *heads, own.scaling, self._window)
        x = self._mix(seen.flatten(1)).add_(x)
        normed = _norm(self._layer.post_attention_layernorm, x)
        inner = nn.functional.silu(self._gate(normed), inplace=True).mul_(self._up(normed))
        return self._down(inner).add_(x)[None]

    def _heads_of(self, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        own, size = self._own, self._own.head_dim
        heads = self._project(x).view(len(x), -1, size)
        turning, value = heads.split_with_sizes([sum(self._heads), self._heads[1]], 1)
        if hasattr(own, "q_norm"):
            query, key = turning.split_with_sizes(self._heads, 1)
            turning = torch.cat([_norm(own.q_norm, query), _norm(own.k_norm, key)], 1)
        cos, sin = cos.view(-1, 1, size), sin.view(-1, 1, size) * self._signs
        turned = (turning * cos).addcmul_(turning.roll(size // 2, -1), sin)
        query, key = turned.split_with_sizes(self._heads, 1)
        return query, key, value


def _norm(layer: Any, x: Tensor) -> Tensor:
    squares: Tensor = torch.linalg.vecdot(x, x)[..., None]
    return (x * squares.div_(x.shape[-1]).add_(layer.variance_epsilon).rsqrt_()).mul_(layer.weight)

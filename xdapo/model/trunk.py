"""Runs a transformers model with our attention in place of its own."""

from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.modeling_layers import GradientCheckpointingLayer

_NAME = "xdapo"
# What models ask of attention that ours does not do.
_UNSUPPORTED = ("softcap", "s_aux", "position_bias")


class UnsupportedModelError(Exception):
    """The fast path cannot compute what this model computes."""


class Attention(Protocol):
    def __call__(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
    ) -> Tensor:
        """Tensors are [tokens, heads, head size]. A token sees `window` tokens, itself included."""


def run_trunk(model: Any, ids: Tensor, positions: Tensor, attention: Attention) -> Tensor:
    """The last hidden states, [tokens, hidden size], of one flat row."""
    _select(model, _NAME)
    output = model.base_model(
        input_ids=ids[None],
        position_ids=positions[None],
        use_cache=False,
        xdapo_attention=attention,
    )
    hidden: Tensor = output.last_hidden_state[0]
    return hidden


def run_plain(model: Any, ids: Tensor, keep: int, **arguments: Any) -> Any:
    """The model's own forward pass on one sequence, with logits for its last `keep` tokens."""
    _select(model, None)
    return model(input_ids=ids[None], logits_to_keep=keep, **arguments)


def decoder_layers(model: Any) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def _select(model: Any, name: str | None) -> None:
    current = model.config._attn_implementation
    own = vars(model).setdefault("_xdapo_own_attention", current)
    if current != (name or own):
        model.set_attn_implementation(name or own)


def _dispatch(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    asked = [name for name in _UNSUPPORTED if options.get(name) is not None]
    if asked or mask is not None:
        raise UnsupportedModelError(f"its attention uses {asked[0] if asked else 'its own mask'}")
    if "xdapo_attention" not in options:
        raise UnsupportedModelError("its layers do not pass arguments on to attention")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    output: torch.Tensor = options["xdapo_attention"](
        module.layer_idx, query, key, value, scale, options.get("sliding_window")
    )
    return output[None], None


AttentionInterface.register(_NAME, _dispatch)

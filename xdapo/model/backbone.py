"""Runs a transformers model with our attention in place of its own."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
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


def run_backbone(model: Any, ids: Tensor, positions: Tensor, attention: Attention) -> Tensor:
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


def run_plain(
    model: Any, ids: Tensor, keep: int, attention: str | None = None, **arguments: Any
) -> Any:
    """Runs the model's own forward pass on one sequence, with logits for its last `keep` tokens.

    `attention` names another of transformers' implementations than the one it was loaded with.
    """
    _select(model, attention)
    return model(input_ids=ids[None], logits_to_keep=keep, **arguments)


def layer_configs(config: Any) -> list[Any]:
    """Returns a text config for each layer. They differ in some models, such as Gemma 4."""
    if getattr(config, "is_heterogeneous", False):
        return list(config.per_layer_config)
    return [config] * getattr(config, "num_hidden_layers", 1)


def largest_size(config: Any, name: str) -> int:
    """Returns a size in a text config: the largest if layers differ, and 0 if it has none."""
    values = [getattr(layer, name, None) or 0 for layer in layer_configs(config)]
    return int(max(max(value) if isinstance(value, list | tuple) else value for value in values))


def key_shape(config: Any) -> tuple[int, int]:
    """Returns the heads of a token's key in one layer, and their size."""
    heads = largest_size(config, "num_attention_heads")
    size = largest_size(config, "head_dim") or config.hidden_size // heads
    return largest_size(config, "num_key_value_heads") or heads, size


def transformers_class(module: nn.Module) -> str:
    """Its name. Empty for a model's own code, which may do anything under a known name."""
    return type(module).__name__ if type(module).__module__.startswith("transformers.") else ""


def decoder_layers(model: Any) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def inner_linear_layers(model: Any) -> dict[str, nn.Linear]:
    """Those of the decoder layers: not the head, nor experts, whose weights are fused."""
    inner = {module for layer in decoder_layers(model) for module in layer.modules()}
    return {name: m for name, m in model.named_modules() if m in inner and type(m) is nn.Linear}


def pack_recurrent_layers(model: Any) -> None:
    """Their state would run on from one sequence of a flat row into the next."""
    for layer in decoder_layers(model):
        if (mixer := getattr(layer, "linear_attn", None)) and "forward" not in vars(mixer):
            vars(mixer)["forward"] = partial(_recur, mixer)


def _recur(mixer: Any, hidden_states: Tensor, **options: Any) -> Tensor:
    own: Callable[..., Tensor] = partial(type(mixer).forward, mixer)
    if (attention := options.get("xdapo_attention")) is None:
        return own(hidden_states, **options)
    if not hasattr(attention, "recur"):
        raise UnsupportedModelError("it has recurrent layers")
    output: Tensor = attention.recur(mixer.layer_idx, own, hidden_states)
    return output


def _select(model: Any, name: str | None) -> None:
    current = model.config._attn_implementation
    own = vars(model).setdefault("_xdapo_own_attention", current)
    if current != (name or own):
        model.set_attn_implementation(name or own)


def _dispatch(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    asked = [name for name in _UNSUPPORTED if options.get(name) is not None]
    if asked or attention_mask is not None:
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

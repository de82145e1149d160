"""Runs a transformers model with our attention in place of its own, and finds its parts.

The backbone is the model without its head. Our attention travels to each layer as the keyword
argument `xdapo_attention`, which transformers passes on to `_dispatch`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import ModelOutput

_ATTENTION_NAME = "xdapo"
# What models ask of attention that ours does not do.
_UNSUPPORTED = ("softcap", "s_aux", "position_bias")


class UnsupportedModelError(Exception):
    """The fast path cannot compute what this model computes."""


class Attention(Protocol):
    """Computes one layer's attention. It decides which tokens each token sees."""

    def __call__(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
    ) -> Tensor:
        """Returns the attention's output. It and the inputs are [tokens, heads, head size].

        With a `window`, a token sees that many tokens, itself included.
        """


def run_backbone(
    model: PreTrainedModel, ids: Tensor, positions: Tensor, attention: Attention
) -> Tensor:
    """Returns the last hidden states, [tokens, hidden size], of one packed row of tokens."""
    _select_attention(model, _ATTENTION_NAME)
    output = model.base_model(
        input_ids=ids[None],
        position_ids=positions[None],
        use_cache=False,
        xdapo_attention=attention,
    )
    hidden: Tensor = output.last_hidden_state[0]
    return hidden


def run_plain(
    model: PreTrainedModel, ids: Tensor, keep: int, attention: str | None = None, **arguments: Any
) -> ModelOutput:
    """Runs the model's own forward pass on one sequence, with logits for its last `keep` tokens.

    `attention` names another of transformers' implementations than the one it was loaded with.
    """
    _select_attention(model, attention)
    return model(input_ids=ids[None], logits_to_keep=keep, **arguments)


def layer_configs(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    """Returns a text config for each layer. They differ in some models, such as Gemma 4."""
    if getattr(config, "is_heterogeneous", False):
        return list(config.per_layer_config)
    return [config] * getattr(config, "num_hidden_layers", 1)


def largest_size(config: PreTrainedConfig, name: str) -> int:
    """Returns a size in a text config: the largest if layers differ, and 0 if it has none."""
    values = [getattr(layer, name, None) or 0 for layer in layer_configs(config)]
    return int(max(max(value) if isinstance(value, list | tuple) else value for value in values))


def key_shape(config: PreTrainedConfig) -> tuple[int, int]:
    """Returns the number of key heads in a layer, and their size."""
    heads = largest_size(config, "num_attention_heads")
    size = largest_size(config, "head_dim") or config.hidden_size // heads
    return largest_size(config, "num_key_value_heads") or heads, size


def transformers_class(module: nn.Module) -> str:
    """Returns the name of a module's class if transformers defines it, and otherwise "".

    A model's remote code may do anything under a known name.
    """
    return type(module).__name__ if type(module).__module__.startswith("transformers.") else ""


def decoder_layers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def inner_linear_layers(model: PreTrainedModel) -> dict[str, nn.Linear]:
    """Returns the linear layers inside the decoder layers, by name.

    That leaves out the head, and the experts, whose weights are fused.
    """
    inner = {module for layer in decoder_layers(model) for module in layer.modules()}
    return {
        name: module
        for name, module in model.named_modules()
        if module in inner and type(module) is nn.Linear
    }


def pack_recurrent_layers(model: PreTrainedModel) -> None:
    """Makes recurrent layers run each sequence of a packed row apart.

    Otherwise their state would run on from one sequence into the next.
    """
    for layer in decoder_layers(model):
        mixer = getattr(layer, "linear_attn", None)
        if mixer and "forward" not in vars(mixer):
            vars(mixer)["forward"] = partial(_recurrent_forward, mixer)


def _recurrent_forward(mixer: Any, hidden_states: Tensor, **options: Any) -> Tensor:
    forward: Callable[..., Tensor] = partial(type(mixer).forward, mixer)
    if (attention := options.get("xdapo_attention")) is None:
        return forward(hidden_states, **options)
    if not hasattr(attention, "run_recurrent"):
        raise UnsupportedModelError("it has recurrent layers")
    output: Tensor = attention.run_recurrent(mixer.layer_idx, forward, hidden_states)
    return output


def _select_attention(model: PreTrainedModel, name: str | None) -> None:
    """Switches the model's attention implementation. None is the one that it was loaded with."""
    current = model.config._attn_implementation
    original = vars(model).setdefault("_xdapo_original_attention", current)
    wanted = name or original
    if current != wanted:
        model.set_attn_implementation(wanted)


def _dispatch(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Adapts transformers' attention interface to the `Attention` that `run_backbone` was given."""
    unsupported = [name for name in _UNSUPPORTED if options.get(name) is not None]
    if unsupported:
        raise UnsupportedModelError(f"its attention uses {unsupported[0]}")
    if attention_mask is not None:
        raise UnsupportedModelError("its attention uses its own mask")
    if "xdapo_attention" not in options:
        raise UnsupportedModelError("its layers do not pass arguments on to attention")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    output: torch.Tensor = options["xdapo_attention"](
        module.layer_idx, query, key, value, scale, options.get("sliding_window")
    )
    return output[None], None


AttentionInterface.register(_ATTENTION_NAME, _dispatch)

"""The sizes of a model that decide how much memory it takes. No weight is loaded for them."""

import copy
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from xdapo.config import LoRA
from xdapo.errors import InputError
from xdapo.model.backbone import decoder_layers, key_shape, largest_size
from xdapo.model.lora import target_layers


@dataclass(frozen=True)
class ModelShape:
    """Holds a model's sizes, counted in elements and not in bytes."""

    model_type: str
    parameters: int
    root_parameters: int  # outside the decoder layers: embeddings, last norm and head
    layer_parameters: int  # of the largest decoder layer
    layers: int
    attention_layers: int  # those with a KV cache
    vocabulary: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    has_qk_norm: bool
    latent_size: int  # of a token's cache in one layer under latent attention, or 0
    mlp_size: int  # summed over the experts that one token visits
    active_experts: int  # 0 in a dense model
    adapter_sizes: dict[str, int]  # the parameters of rank-1 adapters, by the layers' name

    @classmethod
    def from_config(cls, config: PreTrainedConfig) -> Self:
        """Returns the shape of the model that a transformers config describes."""
        with torch.device("meta"):
            return cls.from_model(AutoModelForCausalLM.from_config(copy.deepcopy(config)))

    @classmethod
    def from_model(cls, model: PreTrainedModel) -> Self:
        """Returns the shape of a model without adapters, which may be on the meta device."""
        config = model.config.get_text_config()
        hidden, layers = config.hidden_size, config.num_hidden_layers
        parameters = _count(model)
        if by_layer := [_count(layer) for layer in decoder_layers(model)]:
            root, layer = parameters - sum(by_layer), max(by_layer)
        else:  # FSDP finds no layers to gather one by one
            root, layer = parameters, 0
        heads = largest_size(config, "num_attention_heads")
        kv_heads, head_size = key_shape(config) if heads else (0, 0)
        recurrent = list(getattr(config, "layer_types", None) or ()).count("linear_attention")
        latent = largest_size(config, "kv_lora_rank")
        active = largest_size(config, "num_experts_per_tok")
        mlp = largest_size(config, "intermediate_size") or 4 * hidden
        if active:
            expert = largest_size(config, "moe_intermediate_size") or mlp
            mlp = expert * (active + largest_size(config, "n_shared_experts"))
            mlp += largest_size(config, "shared_expert_intermediate_size")
        adapter_sizes: Counter[str] = Counter()
        with suppress(InputError):  # a model with nothing to adapt
            for name, linear in target_layers(model, LoRA()).items():
                adapter_sizes[name.rpartition(".")[2]] += sum(linear.weight.shape)
        return cls(
            model_type=config.model_type,
            parameters=parameters,
            root_parameters=root,
            layer_parameters=layer,
            layers=layers,
            attention_layers=layers - recurrent,
            vocabulary=config.vocab_size,
            hidden=hidden,
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            has_qk_norm=any(name.endswith(".q_norm") for name, _ in model.named_modules()),
            latent_size=latent + largest_size(config, "qk_rope_head_dim") if latent else 0,
            mlp_size=mlp,
            active_experts=active,
            adapter_sizes=dict(adapter_sizes),
        )

    def trained_parameters(self, lora: LoRA | None) -> int:
        """Returns how many parameters have a gradient and moments."""
        if not lora:
            return self.parameters
        names = set(lora.targets or self.adapter_sizes)
        return lora.rank * sum(self.adapter_sizes[name] for name in names)


def _count(module: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())

"""LoRA through peft: trainable adapters in a frozen model's linear layers."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from xdapo.config import LoRA
from xdapo.config.messages import unknown_name_message
from xdapo.errors import InputError
from xdapo.model.backbone import inner_linear_layers
from xdapo.model.routing import expert_blocks

ADAPTER = "default"  # peft's name for a model's only adapter


def require_peft(user: str) -> None:
    """Raises an `InputError` if peft is missing. `user` names what needs it."""
    if not find_spec("peft"):
        raise InputError(f'{user} needs peft, which is not installed: pip install "xdapo[lora]"')


def target_layers(model: PreTrainedModel, config: LoRA) -> dict[str, nn.Linear]:
    """Returns the linear layers that get an adapter, by name. An unknown target is refused."""
    layers = inner_linear_layers(model)
    if expert_blocks(model):  # peft would take these names for the fused experts' as well
        layers = {name: layer for name, layer in layers.items() if ".mlp." not in name}
    if not layers:
        raise InputError("model.lora: this model's layers hold no torch.nn.Linear to adapt")
    kinds = dict.fromkeys(name.rpartition(".")[2] for name in layers)
    for target in config.targets or ():
        if target not in kinds:
            raise InputError(f"model.lora.targets: {unknown_name_message('layer', target, kinds)}")
    wanted = config.targets or kinds
    return {name: layer for name, layer in layers.items() if name.rpartition(".")[2] in wanted}


def add_adapters(model: PreTrainedModel, config: LoRA, seed: int) -> None:
    """Adds fp32 adapters in place, and freezes all other weights.

    They are seeded, since a resume may replay steps that started from them.
    """
    import peft

    layers = target_layers(model, config)
    # An adapter goes to its layer's device, and on the meta device it would lose its values.
    unloaded = {layer: layer.weight for layer in layers.values() if layer.weight.is_meta}
    for layer, weight in unloaded.items():
        layer.weight = nn.Parameter(torch.zeros((), dtype=weight.dtype).expand(weight.shape))
    settings = peft.LoraConfig(
        r=config.rank, lora_alpha=config.alpha, target_modules=list(layers), task_type="CAUSAL_LM"
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed % 2**63)
        peft.inject_adapter_in_model(settings, model)
    for layer, weight in unloaded.items():
        layer.weight = nn.Parameter(weight, requires_grad=False)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    model.eval()


def adapted_layers(model: PreTrainedModel) -> dict[str, Any]:
    """Returns peft's layers that hold an adapter, by name."""
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


@contextmanager
def without_adapters(model: PreTrainedModel) -> Iterator[None]:
    """Runs the base model for a while, by scaling the adapters to zero.

    peft's own switch changes `requires_grad`, which FSDP must not see.
    """
    layers = adapted_layers(model).values()
    for layer in layers:
        layer.set_scale(ADAPTER, 0)
    try:
        yield
    finally:
        for layer in layers:
            layer.set_scale(ADAPTER, 1)


def with_adapter_merged(model: PreTrainedModel, folder: str) -> PreTrainedModel:
    """Returns the model with the adapter in `folder` merged in, and all its weights trainable."""
    import peft

    merged = peft.PeftModel.from_pretrained(model, folder).merge_and_unload()
    vars(merged).pop("peft_config", None)
    return merged.requires_grad_()

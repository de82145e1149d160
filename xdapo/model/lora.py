"""LoRA through peft: trainable adapters in a frozen model's linear layers."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from xdapo.config import LoRA
from xdapo.config.messages import unknown
from xdapo.errors import InputError
from xdapo.model.backbone import inner_linear_layers
from xdapo.model.routing import expert_blocks

ADAPTER = "default"  # peft's name for a model's only one


def require_peft(user: str) -> None:
    if not find_spec("peft"):
        raise InputError(f'{user} needs peft, which is not installed: pip install "xdapo[lora]"')


def target_layers(model: Any, config: LoRA) -> dict[str, nn.Linear]:
    layers = inner_linear_layers(model)
    if expert_blocks(model):  # peft would take these names for the fused experts' as well
        layers = {name: layer for name, layer in layers.items() if ".mlp." not in name}
    if not layers:
        raise InputError("model.lora: this model's layers hold no torch.nn.Linear to adapt")
    kinds = dict.fromkeys(name.rpartition(".")[2] for name in layers)
    for target in config.targets or ():
        if target not in kinds:
            raise InputError(f"model.lora.targets: {unknown('layer', target, kinds)}")
    wanted = config.targets or kinds
    return {name: layer for name, layer in layers.items() if name.rpartition(".")[2] in wanted}


def add_adapters(model: Any, config: LoRA, seed: int) -> None:
    """Freezes all else. Adapters are fp32, and seeded, since a replay starts from them."""
    import peft

    names = list(target_layers(model, config))
    settings = peft.LoraConfig(
        r=config.rank, lora_alpha=config.alpha, target_modules=names, task_type="CAUSAL_LM"
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed % 2**63)
        peft.inject_adapter_in_model(settings, model)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    model.eval()


def adapted_layers(model: Any) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


@contextmanager
def without_adapters(model: Any) -> Iterator[None]:
    """By their scale: peft's own switch changes `requires_grad`, which FSDP must not see."""
    layers = adapted_layers(model).values()
    for layer in layers:
        layer.set_scale(ADAPTER, 0)
    try:
        yield
    finally:
        for layer in layers:
            layer.set_scale(ADAPTER, 1)


def with_adapter_merged(model: Any, folder: str) -> Any:
    import peft

    merged = peft.PeftModel.from_pretrained(model, folder).merge_and_unload()
    vars(merged).pop("peft_config", None)
    return merged.requires_grad_()

"""Refuses settings that this model cannot take, before any of its weights load."""

import torch

from xdapo.config import VLLM, Experiment
from xdapo.errors import InputError
from xdapo.model.backbone import inner_linear_layers
from xdapo.model.lora import require_peft, target_layers
from xdapo.model.routing import expert_blocks
from xdapo.model.source import ModelSource


def check_model_fits(experiment: Experiment, model: ModelSource, device: torch.device) -> None:
    """Refuses parallelism, LoRA, routing replay or int8 that does not suit the model."""
    engine, trainer, config = experiment.engine, experiment.trainer, model.config.get_text_config()
    sizes = {"trainer.sequence_parallel": trainer.sequence_parallel}
    if isinstance(engine, VLLM):
        sizes["engine.tensor_parallel"] = engine.resolved_tensor_parallel
        if engine.expert_parallel > 1 and not any("experts" in key for key in config.to_dict()):
            raise InputError("engine.expert_parallel is set, but the model has no experts")
    for field, size in sizes.items():
        _check_divides_heads(field, size, "model", model)
    if model.is_recurrent and trainer.sequence_parallel > 1:
        raise InputError("trainer.sequence_parallel cannot split this model's recurrent layers")
    if lora := experiment.model.lora:
        require_peft("model.lora")
        target_layers(model.skeleton(), lora)  # refuses a target that the model lacks
    if trainer.routing_replay and not expert_blocks(model.skeleton()):
        raise InputError(
            "trainer.routing_replay (ENABLE_RETURN_ROUTED_EXPERTS) is set, but the model has no "
            "experts"
        )
    if engine.quantization == "int8":
        _check_int8(model, device)


def check_frozen_model_fits(experiment: Experiment, name: str, model: ModelSource) -> None:
    """Refuses a sequence parallelism that does not suit a teacher."""
    size = experiment.trainer.sequence_parallel
    _check_divides_heads("trainer.sequence_parallel", size, name, model)
    if model.is_recurrent and size > 1:
        raise InputError(f"trainer.sequence_parallel cannot split the {name}'s recurrent layers")


def _check_divides_heads(field: str, size: int, name: str, model: ModelSource) -> None:
    if (heads := getattr(model.config.get_text_config(), "num_attention_heads", 1)) % size:
        raise InputError(f"{field} ({size}) must divide the {name}'s {heads} attention heads")


def _check_int8(model: ModelSource, device: torch.device) -> None:
    skeleton = model.skeleton()
    layers = inner_linear_layers(skeleton)
    if expert_blocks(skeleton) or not layers:
        kind = "experts" if layers else "layers"
        raise InputError(f"engine.quantization=int8 cannot quantize this model's {kind}")
    if device.type != "cuda":
        return
    for name, layer in layers.items():
        if layer.in_features % 8 or layer.out_features % 8:
            raise InputError(
                f"engine.quantization=int8 on a GPU needs sizes in eights, unlike {name}"
            )

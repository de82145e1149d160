"""Writes a model's fp32 weights, or its adapter, in the Hugging Face format. All ranks call it."""

import copy
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import GenerationConfig, PreTrainedModel

from xdapo.model.lora import ADAPTER
from xdapo.trainer.fsdp import full_tensor, full_weights
from xdapo.trainer.parallel_dims import ParallelDims
from xdapo.utils.disk import explain_write_errors


def export_model(model: PreTrainedModel, folder: Path, dims: ParallelDims) -> None:
    """Gathers the weights with any adapters merged, and has rank 0 write the model."""
    gathered = full_weights(model, torch.float32, dims.device)
    state = {name: tensor.cpu() for name, tensor in gathered if dims.rank == 0}
    if dims.rank > 0:
        return
    # Saving validates the generation config more strictly than loading did, so it goes apart.
    generation, model.generation_config = model.generation_config, GenerationConfig()
    try:
        with explain_write_errors(folder):
            model.save_pretrained(folder, state_dict=state)
            config = copy.deepcopy(model.config)
            config.dtype = torch.float32  # not that of LoRA's base, which would round its update
            config.save_pretrained(folder)
            generation.to_json_file(folder / "generation_config.json")
    finally:
        model.generation_config = generation


def export_adapter(model: PreTrainedModel, folder: Path, dims: ParallelDims) -> None:
    """Gathers the LoRA adapter, and has rank 0 write it as peft does."""
    state = {}
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            peft_name = "base_model.model." + name.replace(f".{ADAPTER}.", ".")
            state[peft_name] = full_tensor(weight, dims.device).cpu()
    if dims.rank == 0:
        settings, base = model.peft_config[ADAPTER], Path(model.name_or_path)
        settings.base_model_name_or_path = str(base.absolute() if base.is_dir() else base)
        with explain_write_errors(folder):
            settings.save_pretrained(folder)
            save_file(state, folder / "adapter_model.safetensors", {"format": "pt"})

"""Writes a model's weights, or its adapter, in the Hugging Face format, a layer at a time."""

import copy
import json
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from xdapo.model.lora import ADAPTER
from xdapo.model.tensor_files import file_layout, tensor_bytes
from xdapo.model.weights import as_in_checkpoint, by_layer, named_weights
from xdapo.trainer.fsdp import full_tensor, sent_dtype, weights_on_host
from xdapo.trainer.parallel_dims import ParallelDims
from xdapo.utils.disk import explain_write_errors
from xdapo.utils.process import release_freed_memory

FILE_BYTES = 5 * 10**9  # of one file of weights, unless a single tensor is larger


def export_model(
    model: PreTrainedModel, folder: Path, dims: ParallelDims, dtype: torch.dtype
) -> None:
    """Has rank 0 write the model, with any adapters merged. All ranks must call it."""
    weights = weights_on_host(model, dtype, dims)
    try:
        if dims.rank == 0:
            write_weights(model, weights, folder, dtype)
            config = copy.deepcopy(model.config)
            config.dtype = dtype  # not that of LoRA's base, which would round its update
            with explain_write_errors(folder):
                config.save_pretrained(folder)
    finally:
        deque(weights, maxlen=0)  # the others wait for rank 0 in each gather, even if it has failed


def export_adapter(model: PreTrainedModel, folder: Path, dims: ParallelDims) -> None:
    """Has rank 0 write the LoRA adapter as peft does. All ranks must call it."""
    state = {}
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            peft_name = "base_model.model." + name.replace(f".{ADAPTER}.", ".")
            state[peft_name] = full_tensor(weight, dims.device).cpu()
    if dims.rank == 0:
        with explain_write_errors(folder):
            model.peft_config[ADAPTER].save_pretrained(folder)
            save_file(state, folder / "adapter_model.safetensors", {"format": "pt"})


def write_weights(
    model: PreTrainedModel, weights: Iterator[Tensor], folder: Path, dtype: torch.dtype
) -> None:
    """Writes the files that `save_pretrained` would, and holds only one layer at a time.

    `weights` has a whole tensor for each of `named_weights(model)`, in that order.
    """
    planned = {
        name: torch.empty(weight.shape, dtype=sent_dtype(weight, dtype), device="meta")
        for name, weight in named_weights(model).items()
    }
    with explain_write_errors(folder):
        places = _start_files(dict(as_in_checkpoint(model, planned.items())), folder)
        for layer in by_layer(planned.items()):
            tensors = islice(weights, len(layer))
            cast = ((n, t.to(layer[n].dtype)) for n, t in zip(layer, tensors, strict=True))
            _write_in_place(as_in_checkpoint(model, cast), places)
            release_freed_memory()


def _write_in_place(
    tensors: Iterator[tuple[str, Tensor]], places: dict[str, tuple[Path, int]]
) -> None:
    for name, tensor in tensors:
        path, offset = places[name]
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(tensor_bytes(tensor))


def _start_files(planned: dict[str, Tensor], folder: Path) -> dict[str, tuple[Path, int]]:
    """Writes the files' headers and their index, and returns each tensor's file and offset."""
    files: list[dict[str, Tensor]] = [{}]
    size = 0
    for name, tensor in planned.items():
        if files[-1] and size + tensor.nbytes > FILE_BYTES:
            files.append({})
            size = 0
        files[-1][name] = tensor
        size += tensor.nbytes
    places: dict[str, tuple[Path, int]] = {}
    for number, tensors in enumerate(files, 1):
        part = f"-{number:05d}-of-{len(files):05d}" if len(files) > 1 else ""
        path = folder / f"model{part}.safetensors"
        header, offsets = file_layout(tensors)
        path.write_bytes(header)
        places |= {name: (path, offset) for name, offset in offsets.items()}
    if len(files) > 1:
        index = {
            "metadata": {"total_size": sum(tensor.nbytes for tensor in planned.values())},
            "weight_map": {name: path.name for name, (path, _) in places.items()},
        }
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    return places

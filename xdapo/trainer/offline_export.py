"""Writes a model's weights with no trainer: on one CPU, from a checkpoint or from the base."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from xdapo.config import LoRA
from xdapo.errors import InputError
from xdapo.model.description import ModelDescription
from xdapo.model.lora import require_peft
from xdapo.model.source import ModelSource
from xdapo.model.weights import as_in_checkpoint, named_weights
from xdapo.trainer.checkpoint_io import BUFFERS_FILE, load_shard, shard_file
from xdapo.trainer.export import export_adapter
from xdapo.trainer.fsdp import full_weights
from xdapo.trainer.parallel_dims import ParallelDims
from xdapo.utils.disk import explain_write_errors

FILE_BYTES = 5 * 10**9  # of one file of weights, which is all that is held at a time

_CPU = torch.device("cpu")


def export_base(description: ModelDescription, lora: LoRA | None, seed: int, folder: Path) -> None:
    """Writes the model as it was before the first step."""
    with TemporaryDirectory() as scratch:
        source = description.source(Path(scratch))
        model = source.load_for_training(_CPU, getattr(torch, description.dtype), lora, seed)
        _export_loaded(model, lora, folder)
    description.write(folder)


def export_saved(
    description: ModelDescription, lora: LoRA | None, checkpoint: Path, ranks: int, folder: Path
) -> None:
    """Writes the model of a checkpoint that `ranks` ranks saved. A critic is left out."""
    shards = [checkpoint / shard_file("weights", rank) for rank in range(ranks)]
    with TemporaryDirectory() as scratch:
        source = description.source(Path(scratch))
        if lora:
            model = _with_saved_adapters(source, getattr(torch, description.dtype), lora, shards)
            _export_loaded(model, lora, folder)
        else:
            model = source.skeleton()
            _write_weights(model, _saved_weights(source, model, shards), folder)
    description.write(folder)


def _with_saved_adapters(
    source: ModelSource, dtype: torch.dtype, lora: LoRA, shards: list[Path]
) -> PreTrainedModel:
    """Returns the model with a checkpoint's adapters. Its base is read only to be merged."""
    require_peft("a checkpoint of LoRA")
    home = _CPU if lora.export == "merged" else torch.device("meta")
    model = source.load_for_training(home, dtype, lora, seed=0)
    model.name_or_path = source.path
    shapes = {name: tuple(w.shape) for name, w in model.named_parameters() if w.requires_grad}
    adapters = {name: torch.empty(shape) for name, shape in shapes.items()}
    load_shard(shards, adapters, shapes, ParallelDims(_CPU))
    model.load_state_dict(adapters, strict=False, assign=True)
    return model


def _saved_weights(
    source: ModelSource, skeleton: PreTrainedModel, shards: list[Path]
) -> Iterator[tuple[str, Tensor]]:
    """Yields each of the model's weights, joined from the ranks' rows."""
    checkpoint = shards[0].parent
    wrong_model = f"the checkpoint {checkpoint} is not of the model {source.path}"
    paths = [*shards, *checkpoint.glob(BUFFERS_FILE)]
    holders: dict[str, list[Path]] = {}
    for path in paths:
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                holders.setdefault(name, []).append(path)
    expected = named_weights(skeleton)
    if extra := [n for n in holders if n not in expected and not n.startswith("value_head.")]:
        raise InputError(f"{wrong_model}: only the checkpoint has {min(extra)}")
    base: dict[str, Tensor] = {}
    for name, weight in expected.items():
        if name in holders:
            rows = torch.cat([_read(path, name) for path in holders[name]])
            if rows.shape != (weight.shape or (1,)):  # a scalar is saved as one row
                raise InputError(f"{wrong_model}: its {name} has the shape {tuple(rows.shape)}")
            yield name, rows.reshape(weight.shape)
        elif not weight.numel():
            yield name, torch.empty_like(weight, device=_CPU)
        elif weight.requires_grad:
            raise InputError(f"{wrong_model}: only the model has {name}")
        else:  # earlier releases saved no buffers
            base = base or named_weights(source.load_weights(_CPU))
            yield name, base[name]


def _read(path: Path, name: str) -> Tensor:
    """Reads one tensor. A file that stayed open would keep all that was read of it in memory."""
    with safe_open(path, "pt") as file:
        tensor: Tensor = file.get_tensor(name)
    return tensor


def _export_loaded(model: PreTrainedModel, lora: LoRA | None, folder: Path) -> None:
    if lora and lora.export == "adapter":
        export_adapter(model, folder, ParallelDims(_CPU))
    else:
        _write_weights(model, full_weights(model, torch.float32, _CPU), folder)


def _write_weights(
    model: PreTrainedModel, weights: Iterable[tuple[str, Tensor]], folder: Path
) -> None:
    """Writes the weights as `save_pretrained` would, but a file at a time."""
    names_by_file, total_bytes = [], 0
    with explain_write_errors(folder):
        for number, tensors in enumerate(_in_files(as_in_checkpoint(model, weights))):
            save_file(tensors, folder / str(number), {"format": "pt"})
            names_by_file.append(list(tensors))
            total_bytes += sum(tensor.nbytes for tensor in tensors.values())
            tensors.clear()
        if (count := len(names_by_file)) == 1:
            (folder / "0").rename(folder / "model.safetensors")
            return
        weight_map: dict[str, str] = {}
        for number, names in enumerate(names_by_file):
            file = f"model-{number + 1:05d}-of-{count:05d}.safetensors"
            (folder / str(number)).rename(folder / file)
            weight_map |= dict.fromkeys(names, file)
        index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _in_files(weights: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    tensors: dict[str, Tensor] = {}
    size = 0
    for name, tensor in weights:
        if tensors and size + tensor.nbytes > FILE_BYTES:
            yield tensors
            tensors, size = {}, 0
        tensors[name] = tensor.contiguous()
        size += tensor.nbytes
    yield tensors

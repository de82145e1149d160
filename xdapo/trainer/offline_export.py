"""Writes a model's weights with no trainer: on one CPU, from a checkpoint or from the base."""

from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor
from transformers import PreTrainedModel

from xdapo.config import LoRA
from xdapo.errors import InputError
from xdapo.model.description import ModelDescription
from xdapo.model.lora import adapted_layers, require_peft
from xdapo.model.source import ModelSource
from xdapo.model.tensor_files import read_tensor, shapes_in
from xdapo.model.weights import named_weights
from xdapo.trainer.checkpoint_io import BUFFERS_FILE, load_shard, shard_file
from xdapo.trainer.export import export_adapter, write_weights
from xdapo.trainer.fsdp import merge_adapter
from xdapo.trainer.parallel_dims import ParallelDims

_CPU, _META = torch.device("cpu"), torch.device("meta")


def export_base(
    description: ModelDescription,
    lora: LoRA | None,
    seed: int,
    folder: Path,
    dtype: str = "float32",
) -> None:
    """Writes the model as it was before the first step."""
    with TemporaryDirectory() as scratch:
        source = description.source(Path(scratch))
        model = source.load_for_training(_META, getattr(torch, description.dtype), lora, seed)
        _export_on_base(source, model, lora, folder, getattr(torch, dtype))
    description.write(folder, dtype)


def export_saved(
    description: ModelDescription,
    lora: LoRA | None,
    checkpoint: Path,
    ranks: int,
    folder: Path,
    dtype: str,
) -> None:
    """Writes the model of a checkpoint that `ranks` ranks saved. A critic is left out."""
    shards = [checkpoint / shard_file("weights", rank) for rank in range(ranks)]
    with TemporaryDirectory() as scratch:
        source = description.source(Path(scratch))
        if lora:
            model = _with_saved_adapters(source, getattr(torch, description.dtype), lora, shards)
            _export_on_base(source, model, lora, folder, getattr(torch, dtype))
        else:
            model = source.skeleton()
            weights = _saved_weights(source, model, shards)
            write_weights(model, weights, folder, getattr(torch, dtype))
    description.write(folder, dtype)


def _with_saved_adapters(
    source: ModelSource, dtype: torch.dtype, lora: LoRA, shards: list[Path]
) -> PreTrainedModel:
    """Returns the model with a checkpoint's adapters, and with its base on the meta device."""
    require_peft("a checkpoint of LoRA")
    model = source.load_for_training(_META, dtype, lora, seed=0)
    adapters = {name: w.detach() for name, w in model.named_parameters() if w.requires_grad}
    shapes = {name: tuple(weight.shape) for name, weight in adapters.items()}
    load_shard(shards, adapters, shapes, ParallelDims(_CPU))
    return model


def _saved_weights(
    source: ModelSource, skeleton: PreTrainedModel, shards: list[Path]
) -> Iterator[Tensor]:
    """Yields each of the model's weights, joined from the ranks' rows."""
    checkpoint = shards[0].parent
    wrong_model = f"the checkpoint {checkpoint} is not of the model {source.path}"
    holders: dict[str, list[Path]] = {}
    for path in (*shards, *checkpoint.glob(BUFFERS_FILE)):
        for name in shapes_in(path):
            holders.setdefault(name, []).append(path)
    expected = named_weights(skeleton)
    if extra := [n for n in holders if n not in expected and not n.startswith("value_head.")]:
        raise InputError(f"{wrong_model}: only the checkpoint has {min(extra)}")
    read_base = None
    for name, weight in expected.items():
        if name in holders:
            rows = torch.cat([read_tensor(path, name) for path in holders[name]])
            if rows.shape != (weight.shape or (1,)):  # a scalar is saved as one row
                raise InputError(f"{wrong_model}: its {name} has the shape {tuple(rows.shape)}")
            yield rows.reshape(weight.shape)
        elif not weight.numel():
            yield torch.empty_like(weight, device=_CPU)
        elif weight.requires_grad:
            raise InputError(f"{wrong_model}: only the model has {name}")
        else:  # earlier releases saved no buffers
            read_base = read_base or _base_reader(source, torch.float32)
            yield read_base(name)


def _export_on_base(
    source: ModelSource, model: PreTrainedModel, lora: LoRA | None, folder: Path, dtype: torch.dtype
) -> None:
    """Writes the adapters of a model on the meta device, alone or merged into its base."""
    if lora and lora.export == "adapter":
        export_adapter(model, folder, ParallelDims(_CPU))
        return
    read_base, adapted = _base_reader(source, model.dtype), adapted_layers(model)

    def merged(name: str, weight: Tensor) -> Tensor:
        tensor = read_base(name).to(weight.dtype)  # rounded as it was in training
        if layer := adapted.get(name.removesuffix(".weight")):
            base, tensor = tensor, torch.empty(weight.shape, dtype=dtype)
            merge_adapter(tensor, base, layer, _CPU)
        return tensor

    write_weights(model, (merged(*item) for item in named_weights(model).items()), folder, dtype)


def _base_reader(source: ModelSource, dtype: torch.dtype) -> Callable[[str], Tensor]:
    """Returns a function that gives the base model's weight of a name."""
    if not (stored := source.stored_weights()):
        return named_weights(source.load_weights(_CPU, dtype)).__getitem__
    computed = named_weights(source.without_weights(_META, dtype))  # buffers that no file holds
    return lambda name: stored.read(name) if name in stored else computed[name]

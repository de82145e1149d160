"""FSDP2: shards a model over the ranks, fills the shards, and gathers them again."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import PreTrainedModel

from xdapo.model.backbone import decoder_layers
from xdapo.model.lora import ADAPTER, adapted_layers
from xdapo.model.stored_weights import StoredWeights
from xdapo.model.weights import assign, named_weights, plain_name
from xdapo.trainer.checkpoint_io import local_shard
from xdapo.trainer.forward import Policy
from xdapo.trainer.parallel_dims import ParallelDims


def shard(
    policy: Policy,
    dims: ParallelDims,
    dtype: torch.dtype,
    offload: bool,
    stored: StoredWeights | None,
) -> None:
    """Shards a policy in place, and fills the shards.

    Each rank reads its own rows of the weights in `stored`. All else comes from rank 0, whose
    policy must hold it on the CPU.
    """
    unsharded = {name: parameter.detach() for name, parameter in policy.named_parameters()}
    buffers = dict(policy.named_buffers())
    ties = _tied_parameters(policy)

    def tie_again() -> None:
        for owner, name, (source, source_name) in ties:
            setattr(owner, name, getattr(source, source_name))

    policy.to("meta")
    tie_again()  # a change of device parts them

    mesh = init_device_mesh(dims.device.type, (dims.world_size,))
    # Inputs are left as they are: positions and temperatures must not be rounded to bf16.
    precision = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    offload_policy = CPUOffloadPolicy(dims.device.type == "cuda") if offload else OffloadPolicy()
    for module in [*decoder_layers(policy.model), policy]:  # tied weights stay in the root
        fully_shard(module, mesh=mesh, mp_policy=precision, offload_policy=offload_policy)
    register_fsdp_forward_method(policy, "probe")

    def from_rank_0(tensor: Tensor) -> Tensor:
        """Returns what this rank passes to a collective whose source is rank 0."""
        if tensor.is_meta:
            return torch.empty_like(tensor, device=dims.device)
        return tensor.to(dims.device)

    def stored_name(name: str) -> str:
        return plain_name(name.removeprefix("model."))

    home, shards = torch.device("cpu") if offload else dims.device, {}
    for name in list(unsharded):
        whole, parameter = unsharded.pop(name), policy.get_parameter(name)
        if stored and stored_name(name) in stored:
            part = torch.empty_like(parameter, device=home, requires_grad=False)
            local_shard(part).copy_(stored.read(stored_name(name), dims.rows(len(whole))))
        else:
            placements = parameter.placements  # type: ignore[attr-defined]
            part = distribute_tensor(from_rank_0(whole), mesh, placements, src_data_rank=0)
            part = part.to(home, copy=True)  # or a view would keep the whole tensor alive
        shards[name] = nn.Parameter(part, parameter.requires_grad)
    for name, parameter in shards.items():
        assign(policy, name, parameter)
    tie_again()
    for name, buffer in buffers.items():
        if stored and stored_name(name) in stored and dims.rank == 0:
            buffer.copy_(stored.read(stored_name(name)))
        received = from_rank_0(buffer)
        dist.broadcast(received, src=0)
        assign(policy, name, received)


def loading_device(stored: StoredWeights | None, dims: ParallelDims) -> torch.device:
    """Returns where a rank builds a model for `shard`: only rank 0 ever loads one whole."""
    return torch.device("meta" if stored or dims.rank else "cpu")


def _tied_parameters(root: nn.Module) -> list[tuple[nn.Module, str, tuple[nn.Module, str]]]:
    """Returns the module and name of each repeat of a parameter, with those of its first use."""
    first: dict[Tensor, tuple[nn.Module, str]] = {}
    ties = []
    for module in root.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if parameter in first:
                ties.append((module, name, first[parameter]))
            else:
                first[parameter] = module, name
    return ties


def reshard(policy: nn.Module) -> None:
    """Frees all gathered weights.

    After a forward pass with no backward the root still holds them, and they would go stale.
    """
    for module in policy.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def full_weights(
    model: PreTrainedModel, dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[str, Tensor]]:
    """Yields the model's weights by name: unsharded, in `dtype`, and with adapters merged.

    It gathers one at a time, so all ranks must iterate over it together.
    """
    for name, weight in _merged_weights(model, dtype, device):
        yield name, full_tensor(weight, device)


def weights_on_host(
    model: PreTrainedModel, dtype: torch.dtype, dims: ParallelDims
) -> Iterator[Tensor]:
    """Does as `full_weights`, but only rank 0 gets the weights, in host memory and unnamed."""
    for _, weight in _merged_weights(model, dtype, dims.device):
        yield _gather_to_host(weight, dims) if isinstance(weight, DTensor) else weight.cpu()


def _merged_weights(
    model: PreTrainedModel, dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[str, Tensor]]:
    """Yields the weights in `dtype`, still sharded. Each rank merges adapters into its own rows."""
    adapted = {f"{name}.weight": layer for name, layer in adapted_layers(model).items()}
    for name, weight in named_weights(model).items():
        layer = adapted.get(name)
        merged = weight.detach().to(sent_dtype(weight, dtype), copy=layer is not None)
        if layer:
            merge_adapter(local_shard(merged), local_shard(weight), layer, device)
        yield name, merged


def merge_adapter(out: Tensor, rows: Tensor, layer: Any, device: torch.device) -> None:
    """Writes this rank's `rows` of a base weight, plus the update of its adapter, into `out`."""
    a = full_tensor(layer.lora_A[ADAPTER].weight, device).float()
    b = local_shard(layer.lora_B[ADAPTER].weight).to(device, torch.float32)
    out.copy_(torch.addmm(rows.to(device, torch.float32), b, a, alpha=layer.scaling[ADAPTER]))


def _gather_to_host(weight: DTensor, dims: ParallelDims) -> Tensor:
    """Returns a sharded weight whole on rank 0, and on the meta device on the others."""
    home = "meta" if dims.rank else "cpu"
    if dims.device.type == "cuda":
        return full_tensor(weight, dims.device).to(home)
    # Gloo's collectives would take host memory for a second copy, on every rank.
    whole, own = torch.empty(weight.shape, dtype=weight.dtype, device=home), local_shard(weight)
    if dims.rank == 0:
        whole[: len(own)] = own
        for rank in range(1, dims.world_size):
            if (rows := whole[replace(dims, rank=rank).rows(len(whole))]).numel():
                dist.recv(rows, src=rank)
    elif own.numel():
        dist.send(own.contiguous(), dst=0)
    return whole


def full_tensor(weight: Tensor, device: torch.device) -> Tensor:
    """Returns a whole weight on the device. If it is sharded, every rank must call this."""
    tensor = weight.detach().to(device)
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def sent_dtype(weight: Tensor, dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype in which a weight is sent or exported. A buffer keeps the one it has."""
    return dtype if isinstance(weight, nn.Parameter) else weight.dtype

"""FSDP2: shards a model over the ranks, fills the shards, and gathers them again."""

from collections.abc import Iterator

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
from xdapo.model.weights import named_weights
from xdapo.trainer.forward import Policy
from xdapo.trainer.parallel_dims import ParallelDims


def shard(policy: Policy, dims: ParallelDims, dtype: torch.dtype, offload: bool) -> None:
    """Shards a policy in place, and fills every rank's shards from rank 0's weights.

    Rank 0's policy must hold the weights on the CPU, and the others' be on the meta device.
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

    def on_device(tensor: Tensor) -> Tensor:
        if tensor.is_meta:
            return torch.empty_like(tensor, device=dims.device)
        return tensor.to(dims.device)

    shards = {}
    for name in list(unsharded):
        placements = policy.get_parameter(name).placements  # type: ignore[attr-defined]
        part = distribute_tensor(on_device(unsharded.pop(name)), mesh, placements, src_data_rank=0)
        # A copy, since a shard can be a view that keeps the whole tensor alive.
        part_copy = part.to("cpu" if offload else dims.device, copy=True)
        shards[name] = nn.Parameter(part_copy, policy.get_parameter(name).requires_grad)
    for name, parameter in shards.items():
        _assign(policy, name, parameter)
    tie_again()
    for name, buffer in buffers.items():
        received = on_device(buffer)
        dist.broadcast(received, src=0)
        _assign(policy, name, received)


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


def _assign(root: nn.Module, path: str, tensor: Tensor) -> None:
    owner, _, name = path.rpartition(".")
    setattr(root.get_submodule(owner), name, tensor)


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
    adapted = {f"{name}.weight": layer for name, layer in adapted_layers(model).items()}
    for name, weight in named_weights(model).items():
        tensor = full_tensor(weight.detach().to(sent_dtype(weight, dtype)), device)
        if layer := adapted.get(name):
            a = full_tensor(layer.lora_A[ADAPTER].weight, device).float()
            b = full_tensor(layer.lora_B[ADAPTER].weight, device).float()
            tensor = torch.addmm(tensor.float(), b, a, alpha=layer.scaling[ADAPTER]).to(dtype)
        yield name, tensor


def full_tensor(weight: Tensor, device: torch.device) -> Tensor:
    """Returns a whole weight on the device. If it is sharded, every rank must call this."""
    tensor = weight.detach().to(device)
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def sent_dtype(weight: Tensor, dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype in which a weight goes to the engines. A buffer keeps the one it has."""
    return dtype if isinstance(weight, nn.Parameter) else weight.dtype

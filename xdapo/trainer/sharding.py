"""FSDP2: shards a model over the ranks, fills the shards, and gathers them again."""

from collections.abc import Iterator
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

from xdapo.model.backbone import decoder_layers
from xdapo.model.lora import ADAPTER, adapted_layers
from xdapo.model.weights import named_weights
from xdapo.trainer.forward import Policy
from xdapo.trainer.parallel_dims import ParallelDims


def shard(policy: Policy, ranks: ParallelDims, dtype: torch.dtype, offload: bool) -> None:
    """Rank 0's policy holds the weights on the CPU. The others' are on the meta device."""
    whole = {name: parameter.detach() for name, parameter in policy.named_parameters()}
    buffers = dict(policy.named_buffers())
    ties = _ties(policy)

    def tie_again() -> None:
        for owner, name, (source, source_name) in ties:
            setattr(owner, name, getattr(source, source_name))

    policy.to("meta")
    tie_again()  # a change of device parts them

    mesh = init_device_mesh(ranks.device.type, (ranks.count,))
    # Inputs are left as they are: positions and temperatures must not be rounded to bf16.
    precision = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    place = CPUOffloadPolicy(ranks.device.type == "cuda") if offload else OffloadPolicy()
    for module in [*decoder_layers(policy.model), policy]:  # tied weights stay in the root
        fully_shard(module, mesh=mesh, mp_policy=precision, offload_policy=place)
    register_fsdp_forward_method(policy, "probe")

    def on_device(tensor: Tensor) -> Tensor:
        device = ranks.device
        return torch.empty_like(tensor, device=device) if tensor.is_meta else tensor.to(device)

    shards = {}
    for name in list(whole):
        placements = policy.get_parameter(name).placements  # type: ignore[attr-defined]
        part = distribute_tensor(on_device(whole.pop(name)), mesh, placements, src_data_rank=0)
        # A copy, since a shard can be a view that keeps the whole tensor alive.
        own = part.to("cpu" if offload else ranks.device, copy=True)
        shards[name] = nn.Parameter(own, policy.get_parameter(name).requires_grad)
    for name, parameter in shards.items():
        _assign(policy, name, parameter)
    tie_again()
    for name, buffer in buffers.items():
        dist.broadcast(received := on_device(buffer), src=0)
        _assign(policy, name, received)


def _ties(root: nn.Module) -> list[tuple[nn.Module, str, tuple[nn.Module, str]]]:
    """Each later place of a shared parameter, with its first."""
    first: dict[Tensor, tuple[nn.Module, str]] = {}
    return [
        (module, name, first[parameter])
        for module in root.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if first.setdefault(parameter, (module, name)) != (module, name)
    ]


def _assign(root: nn.Module, path: str, tensor: Tensor) -> None:
    owner, _, name = path.rpartition(".")
    setattr(root.get_submodule(owner), name, tensor)


def reshard(policy: nn.Module) -> None:
    """After a pass with no backward, the root still holds gathered weights, soon to be stale."""
    for module in policy.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def whole_weights(
    model: Any, dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[str, Tensor]]:
    """One at a time, in `dtype` and with adapters merged. All ranks must walk it together."""
    adapted = {f"{name}.weight": layer for name, layer in adapted_layers(model).items()}
    for name, weight in named_weights(model).items():
        tensor = whole(weight.detach().to(sent_dtype(weight, dtype)), device)
        if layer := adapted.get(name):
            a, b = (whole(m[ADAPTER].weight, device).float() for m in (layer.lora_A, layer.lora_B))
            tensor = torch.addmm(tensor.float(), b, a, alpha=layer.scaling[ADAPTER]).to(dtype)
        yield name, tensor


def whole(weight: Tensor, device: torch.device) -> Tensor:
    tensor = weight.detach().to(device)
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def sent_dtype(weight: Tensor, dtype: torch.dtype) -> torch.dtype:
    """Buffers keep their own, as they do in the trainer."""
    return dtype if isinstance(weight, nn.Parameter) else weight.dtype

"""Checks the config against this machine, and chooses the device and dtype to compute with."""

import logging
import os
from dataclasses import dataclass
from importlib.util import find_spec

import torch

from xdapo.config import VLLM, Experiment
from xdapo.errors import InputError
from xdapo.resources.gpu import Gpu
from xdapo.resources.placement import GPUS_A_NODE, Placement, place
from xdapo.utils.cuda_driver import require_working_driver

OWN_HEAD = "XDAPO_HEAD"  # set by launch/multinode.sh: where other nodes find the launcher

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Hardware:
    """Says what a run computes on, and in which dtype."""

    device: torch.device
    dtype: torch.dtype
    gpus: int  # on this machine, or 0 if the run uses none of them
    gpu: Gpu | None  # their size, or None if there are none


def usable_cores() -> int:
    """Returns how many CPU cores this process may run on."""
    if hasattr(os, "sched_getaffinity"):  # macOS has none
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def choose_hardware(experiment: Experiment) -> Hardware:
    """Returns this machine's devices, or raises an InputError if they cannot run the config."""
    resources = experiment.resources
    if resources.device != "cpu":
        require_working_driver()
    gpus = 0 if resources.device == "cpu" else torch.cuda.device_count()
    on_gpu = gpus > 0 or resources.device == "cuda"
    placement = place(experiment, gpus)
    has_cluster = bool(os.environ.get("RAY_ADDRESS") or os.environ.get(OWN_HEAD))
    if not (placement.on_ray and has_cluster):
        _check_this_machine(placement, gpus if on_gpu else usable_cores(), on_gpu)
    if isinstance(experiment.engine, VLLM) and experiment.engine.expert_parallel > 1 and not on_gpu:
        raise InputError("engine.expert_parallel needs GPUs: vLLM's CPU kernel crashes with it")
    if isinstance(experiment.engine, VLLM) and not find_spec("vllm"):
        raise InputError('engine is vllm, which is not installed: pip install "xdapo[vllm]"')
    replays = isinstance(experiment.engine, VLLM) and experiment.trainer.routing_replay
    if replays and not on_gpu and not find_spec("triton"):
        raise InputError("trainer.routing_replay with vLLM needs a GPU, or Triton's CPU build")
    if on_gpu and not find_spec("vllm"):
        log.info("vLLM is not installed, so the embedded engine generates, which is slower")
    if experiment.trainer.offload and not on_gpu:
        raise InputError("trainer.offload needs a GPU: on a CPU all is in host memory already")
    # A launcher with no GPU of its own takes the cluster's to have bf16.
    has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False) if gpus else on_gpu
    gpu = Gpu(torch.cuda.get_device_properties(0).total_memory) if gpus else None
    device = torch.device("cuda" if on_gpu else "cpu")
    return Hardware(device, _dtype(experiment, has_bf16), gpus, gpu)


def assume_hardware(experiment: Experiment, gpu: Gpu) -> Hardware:
    """Returns nodes with GPUs of that size, whatever this machine has or has installed."""
    place(experiment, GPUS_A_NODE)  # a bad split is told before the data is read
    if experiment.resources.device == "cpu":
        log.warning("resources.device=cpu is set aside, since the check is for GPUs")
    if not isinstance(experiment.engine, VLLM) and not find_spec("vllm"):
        log.info("this checks the embedded engine; if the GPUs have vLLM, add engine=vllm")
    return Hardware(torch.device("cuda"), _dtype(experiment, has_bf16=True), GPUS_A_NODE, gpu)


def _dtype(experiment: Experiment, has_bf16: bool) -> torch.dtype:
    dtype = experiment.model.dtype
    in_bf16 = dtype == "bfloat16" or (dtype == "auto" and has_bf16)
    return torch.bfloat16 if in_bf16 else torch.float32


def _check_this_machine(placement: Placement, devices: int, on_gpu: bool) -> None:
    """Checks a placement that has only this machine's `devices`: its GPUs, or else its cores."""
    if not devices:
        raise InputError("resources.device is cuda, but torch sees no GPU")
    if placement.nodes > 1:
        raise InputError(
            f"resources.nodes is {placement.nodes}, but RAY_ADDRESS names no cluster: "
            "launch/multinode.sh starts one"
        )
    if placement.per_node > devices:
        raise InputError(
            f"resources.workers_per_node is {placement.per_node}, but this machine has only "
            f"{devices} {'visible GPUs' if on_gpu else 'cores, and no GPU in use'}"
        )
    if on_gpu and placement.per_node < devices:
        log.warning(
            "this run uses %d of %d visible GPUs; resources.workers_per_node=all takes them all",
            placement.per_node,
            devices,
        )

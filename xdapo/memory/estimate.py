"""Estimates the memory of a run's devices while they train and while they generate."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import psutil
import torch

from xdapo.config import VLLM, Experiment
from xdapo.engine.vllm.backend import step_tokens
from xdapo.kernels.selection import wants_fusion
from xdapo.memory.shape import ModelShape
from xdapo.memory.trainer import FrozenShape, Parts, TrainerMemory
from xdapo.resources.gpu import GB, Gpu
from xdapo.resources.placement import Placement, place

_GIB = 2**30
_BYTES_PER_LOGIT = 16  # sampling holds about four copies in fp32


@dataclass(frozen=True, kw_only=True)
class MemoryInputs:
    """Holds all that an estimate needs beside the config. No setting about memory changes it."""

    shape: ModelShape
    dtype: torch.dtype
    max_length: int  # of a prompt and its response
    on_gpu: bool
    gpu: Gpu | None  # None on a CPU, and on a launcher that cannot see the run's GPUs
    gpus: int  # what resources.workers_per_node=all means
    trains: bool = True  # False for an evaluation
    frozen_shapes: Mapping[str, ModelShape] = field(default_factory=dict)  # by config section
    loads_whole: bool = False  # a model's files are of a kind that cannot be read in parts


@dataclass(frozen=True, kw_only=True)
class MemoryEstimate:
    """Says how many bytes one device holds while it trains and while it generates."""

    parameters: int  # the model's count
    training: Parts
    generating: Parts
    full_cache: float  # for engine.max_requests requests of the greatest length
    vllm_budget: float | None  # what engine.memory_fraction gives vLLM, on a GPU of known size
    host: float  # the most that one process holds in host memory
    available: float | None  # None if the device's size is unknown

    @property
    def training_total(self) -> float:
        return sum(self.training.values())

    @property
    def generating_total(self) -> float:
        return sum(self.generating.values())

    @property
    def peak(self) -> float:
        return max(self.training_total, self.generating_total)

    @property
    def engine_minimum(self) -> float:
        """Returns what the engine needs to start: weights, one request's cache and activations."""
        return self.weights_and_request + self.generating.get("engine_activations", 0)

    @property
    def weights_and_request(self) -> float:
        """Returns the part of the engine's minimum that is exact."""
        return self.generating.get("engine_weights", 0) + self.generating["one_request_cache"]

    @property
    def vllm_starts(self) -> bool:
        return self.vllm_budget is None or self.engine_minimum <= self.vllm_budget

    @property
    def fits(self) -> bool | None:
        """Returns whether both phases fit and the engine can start, or None for an unknown GPU."""
        if self.available is None:
            return None
        return self.peak <= self.available and self.vllm_starts


def estimate_memory(experiment: Experiment, inputs: MemoryInputs) -> MemoryEstimate:
    """Returns the estimate for a config whose automatic settings are resolved."""
    engine, placement = experiment.engine, place(experiment, inputs.gpus)
    is_vllm = isinstance(engine, VLLM)
    trainer = _trainer_memory(experiment, inputs, placement)
    at_rest = {"trainer_at_rest": trainer.at_rest(has_moments=inputs.trains)}
    at_rest |= trainer.frozen_at_rest()
    if placement.on_ray:
        at_rest["trainer_probe"] = trainer.probe()
    training = trainer.training() if inputs.trains else dict(at_rest)

    generating = dict(at_rest) if placement.is_colocated else {}
    if placement.on_ray or engine.quantization:  # otherwise the engine uses the trainer's
        generating["engine_weights"] = _engine_weights(experiment, inputs)
        sleeps = is_vllm and inputs.on_gpu
        if placement.is_colocated and not sleeps:
            training["engine_weights"] = generating["engine_weights"]
    if not inputs.on_gpu and not is_vllm and not engine.quantization:
        generating["packed_weights"] = inputs.shape.parameters * inputs.dtype.itemsize
    request_cache = generating["one_request_cache"] = _request_cache(experiment, inputs)
    budget = None
    if isinstance(engine, VLLM) and inputs.gpu:  # it takes its whole budget, whatever it needs
        generating["engine_activations"] = _vllm_activations(engine, inputs)
        fixed = generating["engine_weights"] + generating["engine_activations"]
        budget = engine.resolved_memory_fraction * inputs.gpu.total
        if cache := _vllm_argument(engine, "kv_cache_memory_bytes"):
            budget = fixed + cache  # vLLM then ignores the fraction
        generating["further_cache"] = max(budget - fixed - request_cache, 0.0)

    if inputs.on_gpu:
        available = inputs.gpu.usable if inputs.gpu else None
    else:
        available = psutil.virtual_memory().total / placement.per_node
    copies_checkpoint = inputs.trains and experiment.checkpoint.background
    estimate = MemoryEstimate(
        parameters=inputs.shape.parameters,
        training=training,
        generating=generating,
        full_cache=request_cache * engine.max_requests,
        vllm_budget=budget,
        host=trainer.host(inputs.loads_whole, copies_checkpoint),
        available=available,
    )
    if inputs.on_gpu:
        return estimate
    copy = trainer.checkpoint_bytes if copies_checkpoint else 0
    return replace(estimate, host=max(estimate.host, estimate.peak + copy))  # it is the device too


def in_gb(size: float) -> float:
    """Returns decimal gigabytes to three digits, which is more than an estimate knows."""
    return float(f"{size / GB:.3g}")


def _trainer_memory(
    experiment: Experiment, inputs: MemoryInputs, placement: Placement
) -> TrainerMemory:
    sampler, trainer = experiment.sampler, experiment.trainer
    prompt = inputs.max_length - sampler.max_tokens
    groups = math.ceil(sampler.prompts / trainer.updates)
    update_tokens = groups * (prompt + sampler.samples * sampler.max_tokens)
    return TrainerMemory(
        shape=inputs.shape,
        # On a CPU the moments take the same memory wherever they are said to be.
        trainer=trainer if inputs.on_gpu else trainer.replace(offload_optimizer=None),
        loss=experiment.loss,
        dtype=inputs.dtype,
        fused=wants_fusion(experiment.model.kernels, inputs.on_gpu),
        fsdp_ranks=placement.trainers if placement.on_ray else None,
        lora=experiment.model.lora,
        pack_tokens=min(trainer.pack_tokens, update_tokens),  # a small batch never fills a pack
        frozen=tuple(
            # On a CPU, offloading saves nothing.
            FrozenShape(shape, inputs.on_gpu and getattr(experiment, name).is_offloaded(trainer))
            for name, shape in inputs.frozen_shapes.items()
        ),
    )


def _engine_weights(experiment: Experiment, inputs: MemoryInputs) -> float:
    """Returns the bytes of an engine's weights on one device. A quantized weight takes one."""
    engine, shape = experiment.engine, inputs.shape
    quantized = shape.parameters - shape.root_parameters if engine.quantization else 0
    size = quantized + (shape.parameters - quantized) * inputs.dtype.itemsize
    if not isinstance(engine, VLLM):
        return size
    offloaded = _vllm_argument(engine, "cpu_offload_gb") * _GIB
    return max(size / engine.resolved_tensor_parallel - offloaded, 0.0)


def _vllm_activations(engine: VLLM, inputs: MemoryInputs) -> float:
    """Returns what vLLM sets aside for its largest forward pass, and for sampling all rows."""
    shape = inputs.shape
    default_tokens = step_tokens(engine, inputs.max_length, inputs.on_gpu)
    tokens = _vllm_argument(engine, "max_num_batched_tokens") or default_tokens
    elements_per_token = 3 * shape.mlp_size / engine.resolved_tensor_parallel + 4 * shape.hidden
    logits = engine.max_requests * shape.vocabulary * _BYTES_PER_LOGIT
    return tokens * elements_per_token * inputs.dtype.itemsize + logits


def _request_cache(experiment: Experiment, inputs: MemoryInputs) -> float:
    """Returns the bytes of KV cache, on one device, for a request of the greatest length."""
    engine, shape, itemsize = experiment.engine, inputs.shape, inputs.dtype.itemsize
    elements: float = 2 * shape.kv_heads * shape.head_size
    if isinstance(engine, VLLM):
        heads = max(shape.kv_heads / engine.resolved_tensor_parallel, 1)  # no head is split
        elements = shape.latent_size or 2 * heads * shape.head_size
        if str(engine.args.get("kv_cache_dtype")).startswith("fp8"):
            itemsize = 1
    return shape.attention_layers * elements * itemsize * inputs.max_length


def _vllm_argument(engine: VLLM, argument: str) -> float:
    """Returns one of vLLM's own arguments, or 0. A wrong type is for vLLM to refuse."""
    value = engine.args.get(argument)
    return value if isinstance(value, int | float) else 0

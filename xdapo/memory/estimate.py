"""Estimates the memory of a device by arithmetic on the model's config. No weight is loaded."""

from dataclasses import dataclass
from typing import Any

import psutil
import torch

from xdapo.config import VLLM
from xdapo.model.lora import target_layers
from xdapo.model.trunk import key_shape
from xdapo.plan import Plan

_FP32 = 4  # bytes


@dataclass(frozen=True)
class MemoryEstimate:
    """In bytes. Each dict is the parts that one device holds at one time."""

    parameters: int
    training: dict[str, float]
    generating: dict[str, float]  # the least: with the cache of one request
    full_cache: float  # for engine.max_requests requests of the greatest length
    available: float | None  # to each device, if this machine has the run's devices


def estimate_memory(plan: Plan) -> MemoryEstimate:
    experiment, placement, width = plan.experiment, plan.placement, plan.dtype.itemsize
    engine, config = experiment.engine, plan.model.config.get_text_config()
    parameters, trained = _count_parameters(plan)
    shard = trained / placement.trainers
    has_frozen = experiment.model.lora or experiment.loss.kl_coef  # the base, or a reference
    frozen = parameters * width / placement.trainers if has_frozen else 0
    on_gpu = plan.device.type == "cuda"

    training = {"activations": _activations(plan, config), "logits": _logits(plan)}
    if placement.on_ray:
        state, resting = 16 * shard, (4 if on_gpu else 12) * shard
        if experiment.trainer.offload:
            state = resting = frozen = 0
        training["gathered_weights"] = _gathered(plan, config, parameters)
    elif experiment.trainer.offload:  # the working copy alone: gradients leave as they are made
        state = resting = width * shard
    else:  # masters, gradients and two moments; in bf16 also a working copy
        copy = width if width < _FP32 else 0
        state, resting = (16 + copy) * shard, (12 + copy) * shard
    state, resting = state + frozen, resting + frozen
    training = {"weights_and_optimizer": state, **training}

    split = engine.resolved_tensor_parallel if isinstance(engine, VLLM) else 1
    request = _cache_values(config, split) * plan.max_length * width
    generating = {"trainer_at_rest": resting} if placement.is_colocated else {}
    if placement.on_ray or engine.quantization:  # otherwise the engine uses the trainer's
        generating["engine_weights"] = parameters * (1 if engine.quantization else width) / split
        sleeps = isinstance(engine, VLLM) and on_gpu
        if placement.is_colocated and not sleeps:
            training["engine_weights"] = generating["engine_weights"]
    if not on_gpu and not isinstance(engine, VLLM) and not engine.quantization:
        generating["packed_weights"] = parameters * width
    generating["one_request_cache"] = request
    full_cache = request * engine.max_requests
    return MemoryEstimate(parameters, training, generating, full_cache, _available(plan))


def _count_parameters(plan: Plan) -> tuple[int, int]:
    """The model's, and how many are trained."""
    skeleton = plan.model.skeleton()
    count = sum(parameter.numel() for parameter in skeleton.parameters())
    if not (lora := plan.experiment.model.lora):
        return count, count
    return count, lora.rank * sum(
        sum(m.weight.shape) for m in target_layers(skeleton, lora).values()
    )


def _pack_tokens(plan: Plan) -> float:
    """On each rank. A small batch never fills a pack."""
    sampler, trainer = plan.experiment.sampler, plan.experiment.trainer
    prompt = plan.max_length - sampler.max_tokens
    groups = -(-sampler.prompts // trainer.updates)
    update = groups * (prompt + sampler.samples * sampler.max_tokens)
    return min(trainer.pack_tokens, update) / trainer.sequence_parallel


def _activations(plan: Plan, config: Any) -> float:
    hidden, layers, width = plan.model.width, config.num_hidden_layers, plan.dtype.itemsize
    inner = getattr(config, "intermediate_size", None) or 4 * hidden
    if expert := getattr(config, "moe_intermediate_size", None):
        inner = expert * (getattr(config, "num_experts_per_tok", None) or 1)
    layer = 10 * hidden + 4 * inner  # about what backward needs of norms, attention and the MLP
    # Checkpointing keeps each layer's input. One layer's gradients come on top in either case.
    is_checkpointed = plan.experiment.trainer.activation_checkpointing
    kept = layers * hidden + layer if is_checkpointed else layers * layer
    return float(_pack_tokens(plan) * (kept + layer) * width)


def _logits(plan: Plan) -> float:
    loss, rows = plan.experiment.loss, _pack_tokens(plan)
    if loss.mode == "chunk":
        rows = min(rows, loss.chunk_tokens)
    return 3 * rows * plan.model.vocabulary * _FP32  # with their softmax and their gradient


def _gathered(plan: Plan, config: Any, parameters: int) -> float:
    """FSDP2 holds the embeddings, the head and two layers whole, and their gradients."""
    tables = 1 if getattr(config, "tie_word_embeddings", False) else 2
    root = tables * plan.model.vocabulary * plan.model.width
    layer = (parameters - root) / config.num_hidden_layers
    return float((root + 2 * layer) * (plan.dtype.itemsize + _FP32))


def _cache_values(config: Any, split: int) -> float:
    """For one token. A model with no attention has none."""
    if not getattr(config, "num_attention_heads", None):
        return 0
    heads, size = key_shape(config)
    return float(2 * config.num_hidden_layers * max(heads / split, 1) * size)


def _available(plan: Plan) -> float | None:
    if plan.device.type == "cpu":
        return float(psutil.virtual_memory().total / plan.placement.per_node)
    return torch.cuda.get_device_properties(0).total_memory if torch.cuda.device_count() else None

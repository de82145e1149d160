"""Resolves the settings that a GPU run leaves to memory, by trying values in the estimate."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from xdapo.config import VLLM, Disaggregated, Experiment
from xdapo.errors import InputError
from xdapo.kernels.selection import wants_fusion
from xdapo.memory.estimate import MemoryInputs, estimate_memory
from xdapo.memory.trainer import FUSED_MODEL_TYPES
from xdapo.resources.gpu import Gpu
from xdapo.resources.placement import place, trainer_counts

AUTOMATIC_FIELDS = (
    "engine.memory_fraction",
    "engine.tensor_parallel",
    "schedule.trainers",
    "trainer.offload_optimizer",
    "trainer.checkpointed_layers",
)
ASSUMED_GPU_GB = 80  # for vLLM's sizes, on a launcher that cannot see the run's GPUs

_MAX_FRACTION = 0.8  # of a GPU for its engine: CUDA graphs and weight sync come on top
_MAX_WEIGHTS = 0.6  # of vLLM's budget, so that the KV cache holds many requests
_MAX_TRAINING = 0.85  # of a GPU once layers skip checkpointing: speed is not worth a narrow fit


def resolve_settings(experiment: Experiment, inputs: MemoryInputs) -> Experiment:
    """Returns the config with a value for each setting that it left to memory."""
    engine = experiment.engine
    sized = replace(inputs, gpu=inputs.gpu or Gpu.labelled(ASSUMED_GPU_GB))
    picks_fraction = engine.memory_fraction == "auto"
    picks_devices = isinstance(engine, VLLM) and engine.tensor_parallel == "auto"
    # The engine's cache comes first: the moments leave the GPU before the fraction shrinks.
    if picks_fraction:
        experiment = _with(experiment, "engine", memory_fraction=_MAX_FRACTION)
    if picks_devices:
        experiment = _choose_tensor_parallel(experiment, sized)
    experiment = _choose_offload(_choose_trainers(experiment, inputs), inputs)
    if picks_fraction and isinstance(engine, VLLM):
        experiment = _lower_fraction(experiment, sized)
        if picks_devices and not isinstance(experiment.schedule, Disaggregated):
            experiment = _choose_tensor_parallel(experiment, sized)  # for the smaller budget
        experiment = _raise_fraction(experiment, sized)
    return _choose_checkpointed_layers(experiment, inputs)


def chosen_settings(requested: Experiment, resolved: Experiment) -> dict[str, Any]:
    """Returns the values that `resolve_settings` chose, by field."""
    chosen = {}
    for field in AUTOMATIC_FIELDS:
        section, name = field.split(".")
        before, now = (getattr(getattr(e, section), name, None) for e in (requested, resolved))
        if before != now:
            chosen[field] = now
    return chosen


def _with(experiment: Experiment, section: str, **changes: Any) -> Experiment:
    return experiment.replace(**{section: getattr(experiment, section).replace(**changes)})


def _choose_tensor_parallel(experiment: Experiment, inputs: MemoryInputs) -> Experiment:
    engine, shape = experiment.engine, inputs.shape
    assert isinstance(engine, VLLM)
    if engine.expert_parallel > 1:
        return _with(experiment, "engine", tensor_parallel=engine.expert_parallel)
    for size in (2**power for power in range(max(shape.heads, 1).bit_length())):
        if shape.heads % size or (shape.kv_heads % size and size % shape.kv_heads):
            break
        candidate = _with(experiment, "engine", tensor_parallel=size)
        try:
            estimate = estimate_memory(candidate, inputs)
        except InputError:  # the devices cannot be divided so
            break
        experiment, weights = candidate, estimate.generating["engine_weights"]
        assert inputs.gpu
        budget = engine.resolved_memory_fraction * inputs.gpu.total
        if weights <= _MAX_WEIGHTS * budget and estimate.vllm_starts:
            break
    return experiment


def _choose_trainers(experiment: Experiment, inputs: MemoryInputs) -> Experiment:
    """Takes the fewest that fit, from a third on. If none do, the most come closest."""
    schedule, gpu = experiment.schedule, inputs.gpu
    if not isinstance(schedule, Disaggregated) or schedule.trainers or not gpu:
        return experiment
    leanest = experiment
    if _leaves_offload_open(experiment):
        leanest = _with(experiment, "trainer", offload_optimizer=True)

    def fits(count: int) -> bool:
        candidate = _with(leanest, "schedule", trainers=count)
        return estimate_memory(candidate, inputs).training_total <= gpu.usable

    placement = place(experiment, inputs.gpus)
    counts = trainer_counts(experiment, placement.nodes * placement.per_node)
    count = _first_or_last([n for n in counts if n >= placement.trainers], fits)
    return _with(experiment, "schedule", trainers=count)


def _leaves_offload_open(experiment: Experiment) -> bool:
    return experiment.trainer.offload_optimizer is None and not experiment.trainer.offload


def _choose_offload(experiment: Experiment, inputs: MemoryInputs) -> Experiment:
    if not (_leaves_offload_open(experiment) and inputs.trains):
        return experiment
    placement = place(experiment, inputs.gpus)
    if inputs.gpu:
        estimate = estimate_memory(experiment, inputs)
        peak = estimate.peak if placement.is_colocated else estimate.training_total
        is_needed = peak > inputs.gpu.usable
    else:
        is_needed = placement.on_ray and placement.is_colocated
    return _with(experiment, "trainer", offload_optimizer=is_needed)


def _lower_fraction(experiment: Experiment, inputs: MemoryInputs) -> Experiment:
    """Leaves room for what the trainer holds while vLLM is awake."""
    assert inputs.gpu
    parts = estimate_memory(experiment, inputs).generating
    room = inputs.gpu.usable - parts.get("trainer_at_rest", 0) - parts.get("trainer_probe", 0)
    fraction = math.floor(100 * room / inputs.gpu.total) / 100
    return _with(experiment, "engine", memory_fraction=min(max(fraction, 0.01), _MAX_FRACTION))


def _raise_fraction(experiment: Experiment, inputs: MemoryInputs) -> Experiment:
    """Gives vLLM its minimum even without room, so that the estimate shows what is lacking."""
    assert inputs.gpu
    minimum = estimate_memory(experiment, inputs).engine_minimum
    needed = min(math.ceil(100 * minimum / inputs.gpu.total) / 100, _MAX_FRACTION)
    fraction = max(experiment.engine.resolved_memory_fraction, needed)
    return _with(experiment, "engine", memory_fraction=fraction)


def _choose_checkpointed_layers(experiment: Experiment, inputs: MemoryInputs) -> Experiment:
    """Leaves all layers checkpointed unless the estimate knows what each of them saves."""
    trainer, gpu = experiment.trainer, inputs.gpu
    is_open = trainer.activation_checkpointing and trainer.checkpointed_layers is None
    is_known = (
        wants_fusion(experiment.model.kernels, inputs.on_gpu)
        and inputs.shape.model_type in FUSED_MODEL_TYPES
        and inputs.dtype == torch.bfloat16  # flash attention takes no fp32
    )
    if not (is_open and is_known and gpu and inputs.trains):
        return experiment

    def fits(count: int) -> bool:
        candidate = _with(experiment, "trainer", checkpointed_layers=count)
        limit = min(_MAX_TRAINING * gpu.total, gpu.usable)
        return estimate_memory(candidate, inputs).training_total <= limit

    count = _first_or_last(range(inputs.shape.layers + 1), fits)
    return _with(experiment, "trainer", checkpointed_layers=count)


def _first_or_last(counts: Sequence[int], fits: Callable[[int], bool]) -> int:
    """Returns the first count that fits, or else the last. All after one that fits must fit."""
    return counts[min(bisect_left(counts, True, key=fits), len(counts) - 1)]

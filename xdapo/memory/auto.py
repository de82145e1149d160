"""Chooses a GPU run's automatic settings, by trying values in the memory estimate."""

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
    "teacher.offload",
)
ASSUMED_GPU_GB = 80  # for vLLM's sizes, on a launcher that cannot see the run's GPUs

_MAX_ENGINE_FRACTION = 0.8  # of a GPU: CUDA graphs and weight sync come on top
_MAX_WEIGHTS_FRACTION = 0.6  # of vLLM's budget, so that the KV cache holds many requests
# Of a GPU, once layers skip checkpointing: their speed is not worth a narrow fit.
_MAX_TRAINING_FRACTION = 0.85


def resolve_settings(experiment: Experiment, inputs: MemoryInputs) -> Experiment:
    """Returns the config with a value for each of `AUTOMATIC_FIELDS` that it left automatic."""
    engine = experiment.engine
    with_gpu = replace(inputs, gpu=inputs.gpu or Gpu.labelled(ASSUMED_GPU_GB))
    auto_fraction = engine.memory_fraction == "auto"
    auto_tensor_parallel = isinstance(engine, VLLM) and engine.tensor_parallel == "auto"
    # The engine's cache comes first: the moments leave the GPU before the fraction shrinks.
    if auto_fraction:
        experiment = _replace_in(experiment, "engine", memory_fraction=_MAX_ENGINE_FRACTION)
    if auto_tensor_parallel:
        experiment = _choose_tensor_parallel(experiment, with_gpu)
    experiment = _choose_trainers(experiment, inputs)
    experiment = _choose_offload(experiment, inputs)
    experiment = _choose_frozen_offload(experiment, inputs)
    if auto_fraction and isinstance(engine, VLLM):
        experiment = _lower_fraction(experiment, with_gpu)
        if auto_tensor_parallel and not isinstance(experiment.schedule, Disaggregated):
            experiment = _choose_tensor_parallel(experiment, with_gpu)  # for the smaller budget
        experiment = _raise_fraction(experiment, with_gpu)
    return _choose_checkpointed_layers(experiment, inputs)


def chosen_settings(requested: Experiment, resolved: Experiment) -> dict[str, Any]:
    """Returns the values that `resolve_settings` chose, by field."""
    chosen = {}
    for field in AUTOMATIC_FIELDS:
        section, name = field.split(".")
        value = getattr(getattr(resolved, section), name, None)
        if value != getattr(getattr(requested, section), name, None):
            chosen[field] = value
    return chosen


def _replace_in(experiment: Experiment, section: str, **changes: Any) -> Experiment:
    """Returns the config with some fields of one section replaced."""
    return experiment.replace(**{section: getattr(experiment, section).replace(**changes)})


def _choose_tensor_parallel(experiment: Experiment, inputs: MemoryInputs) -> Experiment:
    """Takes the smallest power of two at which vLLM's weights leave room for its KV cache.

    If there is none, it takes the largest that the model's heads and the devices allow.
    """
    engine, shape = experiment.engine, inputs.shape
    assert isinstance(engine, VLLM)
    if engine.expert_parallel > 1:
        return _replace_in(experiment, "engine", tensor_parallel=engine.expert_parallel)
    for size in (2**power for power in range(max(shape.heads, 1).bit_length())):
        if shape.heads % size or (shape.kv_heads % size and size % shape.kv_heads):
            break
        candidate = _replace_in(experiment, "engine", tensor_parallel=size)
        try:
            estimate = estimate_memory(candidate, inputs)
        except InputError:  # the devices cannot be divided so
            break
        experiment, weights = candidate, estimate.generating["engine_weights"]
        assert inputs.gpu
        budget = engine.resolved_memory_fraction * inputs.gpu.total
        if weights <= _MAX_WEIGHTS_FRACTION * budget and estimate.vllm_starts:
            break
    return experiment


def _choose_trainers(experiment: Experiment, inputs: MemoryInputs) -> Experiment:
    """Gives a disaggregated trainer the fewest devices that it fits, from about a third on.

    If no split fits, the trainer gets the most that it can.
    """
    schedule, gpu = experiment.schedule, inputs.gpu
    if not isinstance(schedule, Disaggregated) or schedule.trainers or not gpu:
        return experiment
    offloaded = experiment
    if _is_offload_automatic(experiment):
        offloaded = _replace_in(experiment, "trainer", offload_optimizer=True)

    def fits(count: int) -> bool:
        candidate = _replace_in(offloaded, "schedule", trainers=count)
        return estimate_memory(candidate, inputs).training_total <= gpu.usable

    placement = place(experiment, inputs.gpus)
    counts = trainer_counts(experiment, placement.nodes * placement.per_node)
    count = _first_that_fits([n for n in counts if n >= placement.trainers], fits)
    return _replace_in(experiment, "schedule", trainers=count)


def _is_offload_automatic(experiment: Experiment) -> bool:
    return experiment.trainer.offload_optimizer is None and not experiment.trainer.offload


def _choose_offload(experiment: Experiment, inputs: MemoryInputs) -> Experiment:
    """Offloads Adam's moments if the run would not fit otherwise, or may not on unknown GPUs."""
    if not (_is_offload_automatic(experiment) and inputs.trains):
        return experiment
    return _replace_in(experiment, "trainer", offload_optimizer=_lacks_room(experiment, inputs))


def _choose_frozen_offload(experiment: Experiment, inputs: MemoryInputs) -> Experiment:
    """Offloads a teacher if there is still no room. It costs more: a transfer for every pack."""
    for name in inputs.frozen_shapes:
        if getattr(experiment, name).offload is None and not experiment.trainer.offload:
            experiment = _replace_in(experiment, name, offload=_lacks_room(experiment, inputs))
    return experiment


def _lacks_room(experiment: Experiment, inputs: MemoryInputs) -> bool:
    placement = place(experiment, inputs.gpus)
    if not inputs.gpu:
        return placement.on_ray and placement.is_colocated
    estimate = estimate_memory(experiment, inputs)
    peak = estimate.peak if placement.is_colocated else estimate.training_total
    return peak > inputs.gpu.usable


def _lower_fraction(experiment: Experiment, inputs: MemoryInputs) -> Experiment:
    """Lowers vLLM's memory fraction, to leave room for what the trainer holds between steps."""
    assert inputs.gpu
    parts = estimate_memory(experiment, inputs).generating
    held = ("trainer_at_rest", "trainer_probe", "teacher_weights")
    room = inputs.gpu.usable - sum(parts.get(name, 0) for name in held)
    fraction = math.floor(100 * room / inputs.gpu.total) / 100
    fraction = min(max(fraction, 0.01), _MAX_ENGINE_FRACTION)
    return _replace_in(experiment, "engine", memory_fraction=fraction)


def _raise_fraction(experiment: Experiment, inputs: MemoryInputs) -> Experiment:
    """Gives vLLM its minimum even without room, so that the estimate shows what is lacking."""
    assert inputs.gpu
    minimum = estimate_memory(experiment, inputs).engine_minimum
    needed = min(math.ceil(100 * minimum / inputs.gpu.total) / 100, _MAX_ENGINE_FRACTION)
    fraction = max(experiment.engine.resolved_memory_fraction, needed)
    return _replace_in(experiment, "engine", memory_fraction=fraction)


def _choose_checkpointed_layers(experiment: Experiment, inputs: MemoryInputs) -> Experiment:
    """Checkpoints the fewest layers that fit, if the estimate knows what each of them saves."""
    trainer, gpu = experiment.trainer, inputs.gpu
    is_automatic = trainer.activation_checkpointing and trainer.checkpointed_layers is None
    is_known = (
        wants_fusion(experiment.model.kernels, inputs.on_gpu)
        and inputs.shape.model_type in FUSED_MODEL_TYPES
        and inputs.dtype == torch.bfloat16  # flash attention takes no fp32
    )
    if not (is_automatic and is_known and gpu and inputs.trains):
        return experiment

    def fits(count: int) -> bool:
        candidate = _replace_in(experiment, "trainer", checkpointed_layers=count)
        limit = min(_MAX_TRAINING_FRACTION * gpu.total, gpu.usable)
        return estimate_memory(candidate, inputs).training_total <= limit

    count = _first_that_fits(range(inputs.shape.layers + 1), fits)
    return _replace_in(experiment, "trainer", checkpointed_layers=count)


def _first_that_fits(counts: Sequence[int], fits: Callable[[int], bool]) -> int:
    """Returns the first count that fits, or else the last. All after one that fits must fit."""
    return counts[min(bisect_left(counts, True, key=fits), len(counts) - 1)]

"""Finds overrides that would make a run fit its GPUs, by trying them in the estimate."""

import math
from collections.abc import Iterable

from pydantic import ValidationError

from xdapo.config import VLLM, Experiment
from xdapo.config.overrides import apply_overrides
from xdapo.errors import InputError
from xdapo.memory.auto import resolve_settings
from xdapo.memory.estimate import MemoryInputs, estimate_memory
from xdapo.resources.placement import place

Options = list[str]  # values of one setting as overrides on a command line, the mildest first

_AUTO_ENGINE = "engine.memory_fraction=auto engine.tensor_parallel=auto"


def find_remedies(requested: Experiment, inputs: MemoryInputs) -> list[str]:
    """Returns command-line overrides of which each is enough, the least intrusive first."""

    def excess(options: Iterable[str]) -> float:
        return _excess_bytes(requested, inputs, " ".join(options))

    candidates = _candidates(requested, inputs)
    remedies = []
    for options in candidates:
        if mildest := next((option for option in options if not excess([option])), None):
            remedies.append(mildest)
    if remedies:
        return remedies

    chosen: dict[int, str] = {}  # no setting is enough, so take all that help until it fits
    for index, options in enumerate(candidates):
        best = min(options, key=lambda option: excess([*chosen.values(), option]))
        if excess([*chosen.values(), best]) < excess(chosen.values()):
            chosen[index] = best
    if excess(chosen.values()):
        return []
    for index in reversed(list(chosen)):  # and then give back what the others make needless
        others = [option for key, option in chosen.items() if key != index]
        chosen[index] = next(o for o in ["", *candidates[index]] if not excess([*others, o]))
    return [" ".join(option for option in chosen.values() if option)]


def _excess_bytes(requested: Experiment, inputs: MemoryInputs, overrides: str) -> float:
    """Returns the bytes that are lacking with these overrides, or infinity if they are invalid."""
    assert inputs.gpu
    pairs = [override.partition("=")[::2] for override in overrides.split()]
    try:
        experiment = apply_overrides(requested, pairs)
        place(experiment, inputs.gpus)
    except (InputError, ValidationError):
        return math.inf
    estimate = estimate_memory(resolve_settings(experiment, inputs), inputs)
    totals = estimate.training_total, estimate.generating_total
    over = sum(max(total - inputs.gpu.usable, 0) for total in totals)
    return over + max(estimate.engine_minimum - (estimate.vllm_budget or math.inf), 0)


def _candidates(requested: Experiment, inputs: MemoryInputs) -> list[Options]:
    """Returns the options to try for each setting, with the settings that cost least first.

    Some may equal the config's own values. Those lower no excess, so they are never named.
    """
    trainer, shape = requested.trainer, inputs.shape
    placement = place(requested, inputs.gpus)
    if isinstance(requested.engine, VLLM):
        engine = [*_AUTO_ENGINE.split(), _AUTO_ENGINE, "engine.memory_fraction=0.9"]
    else:
        engine = ["engine=vllm", f"engine=vllm {_AUTO_ENGINE}"]
    shortest = requested.data.max_prompt_tokens + requested.sampler.max_tokens
    pack_sizes = dict.fromkeys(max(trainer.pack_tokens // n, shortest) for n in (2, 4, 8))
    can_split = shape.attention_layers == shape.layers  # recurrent layers cannot be
    sequence_parallel_sizes = [n for n in (2, 4, 8) if can_split and shape.heads % n == 0]
    offload = "trainer.offload=true"
    if trainer.offload_optimizer is not None:
        offload += " trainer.offload_optimizer=none"
    candidates = [
        engine,
        ["trainer.offload_optimizer=true"],
        *([f"{name}.offload=true"] for name in inputs.frozen_shapes),
        ["trainer.activation_checkpointing=true", "trainer.checkpointed_layers=none"],
        ["loss.mode=chunk", "loss.mode=chunk loss.chunk_tokens=512"],
        ["model.kernels=auto"],
        ["schedule.trainers=none"],
        [f"trainer.pack_tokens={tokens}" for tokens in pack_sizes],
        [f"trainer.sequence_parallel={n}" for n in sequence_parallel_sizes],
        [offload],
        [f"resources.workers_per_node={n}" for n in (2, 4, 8) if n > placement.per_node],
        [f"resources.nodes={placement.nodes * n}" for n in (2, 3, 4, 8) if placement.per_node > 1],
        ["model.lora.rank=16"] if shape.adapter_sizes else [],  # last: it changes what is learnt
    ]
    return [options for options in candidates if options]

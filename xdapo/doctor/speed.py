"""Measures the trainer's memory against the estimate, and the speed of trainer and engine."""

import time
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Self

import torch
from torch.profiler import ProfilerActivity, profile
from transformers import PreTrainedModel

from xdapo.config import Embedded, PolicyLoss, Trainer
from xdapo.doctor import workloads
from xdapo.doctor.machine import CheckResult, Target
from xdapo.doctor.parity import start_trainer
from xdapo.doctor.workloads import QWEN_1_5B, TINY, Sizes, model_config, random_model
from xdapo.engine.embedded.backend import choose_model_runner
from xdapo.engine.embedded.model_runner import PagedRunner
from xdapo.engine.embedded.scheduler import EmbeddedScheduler
from xdapo.memory.limits import ESTIMATE_MARGIN
from xdapo.memory.shape import ModelShape
from xdapo.memory.trainer import TrainerMemory
from xdapo.trainer.packing import Pack, fill_packs
from xdapo.trainer.stats import step_metrics
from xdapo.trainer.worker import TrainWorker

_RESPONSES = 8  # in a pack
_LOSS = PolicyLoss(tis_cap=None)
# Each is a model and a pack's tokens. A GPU gets the first that fits.
_ON_GPU = [
    (QWEN_1_5B, 32768),
    (QWEN_1_5B | {"num_hidden_layers": 8}, 8192),
    (QWEN_1_5B | {"num_hidden_layers": 2, "vocab_size": 32000}, 4096),
]
_ON_CPU = TINY | {"num_hidden_layers": 4}, 512
# How many prompts the engine gets, and the lengths of the responses to each.
_GENERATED = {"cuda": (32, [16, 32, 32, 64] * 3 + [64, 128, 128, 256]), "cpu": (2, [2, 2, 4, 8])}


@dataclass(frozen=True)
class _Workload:
    """Describes a random model, and the trainer's settings to measure it with."""

    target: Target
    sizes: Sizes
    shape: ModelShape
    trainer: Trainer

    @classmethod
    def choose(cls, target: Target) -> Self:
        """Returns the largest workload that fits, with the fewest checkpointed layers that do."""
        if target.device.type != "cuda":
            return cls._variants(target, *_ON_CPU)[-1]
        room = 0.8 * torch.cuda.mem_get_info(target.device)[0]
        choices = []
        for sizes, tokens in _ON_GPU:
            choices += cls._variants(target, sizes, tokens)
        return next((choice for choice in choices if choice.estimate() < room), choices[-1])

    @classmethod
    def _variants(cls, target: Target, sizes: Sizes, tokens: int) -> list[Self]:
        """Returns a workload for each count of checkpointed layers that a run might choose."""
        shape = ModelShape.from_config(model_config(sizes))
        fewest = 0 if target.dtype == torch.bfloat16 else shape.layers
        return [
            cls(target, sizes, shape, Trainer(pack_tokens=tokens, checkpointed_layers=count))
            for count in range(fewest, shape.layers + 1)
        ]

    def estimate(self) -> float:
        """Returns the bytes that a launch would estimate for the peak of a step."""
        memory = TrainerMemory(
            shape=self.shape,
            trainer=self.trainer,
            loss=_LOSS,
            dtype=self.target.dtype,
            fused=self.target.settings.kernels == "fused",
        )
        return sum(memory.training().values())

    def start(self) -> tuple[PreTrainedModel, TrainWorker, list[Pack]]:
        """Returns the model, its worker, and two full packs."""
        model, tokens = random_model(self.sizes, self.target.device), self.trainer.pack_tokens
        prompt = tokens // 128
        lengths = [(tokens - prompt) // _RESPONSES] * _RESPONSES
        groups = (workloads.random_group(self.sizes, number, prompt, lengths) for number in (0, 1))
        packs = [pack for group in groups for pack in fill_packs(group, tokens)]
        return model, start_trainer(model, self.trainer, _LOSS, self.target), packs

    def __str__(self) -> str:
        dtype = str(self.target.dtype).removeprefix("torch.")
        return (
            f"{self.shape.parameters / 1e6:,.1f}M parameters in {dtype}, packs of "
            f"{self.trainer.pack_tokens:,}, {self.trainer.checkpointed_layers} layers checkpointed"
        )


def check_memory(target: Target) -> CheckResult:
    """Checks that a step takes no more memory than a launch would have estimated."""
    workload = _Workload.choose(target)
    _, worker, packs = workload.start()
    if target.device.type == "cuda":
        measured = worker.step([packs], lr=1e-6).peak_bytes
    else:
        measured = _peak_on_cpu(worker, packs)
    estimate = workload.estimate()
    detail = f"{measured / 1e9:.3g} GB at the peak, and {estimate / 1e9:.3g} estimated ({workload})"
    return measured <= ESTIMATE_MARGIN * estimate, detail


def _peak_on_cpu(worker: TrainWorker, packs: list[Pack]) -> int:
    """Returns the most bytes of live tensors in a step. The process's size would hide them."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        worker.step([packs], lr=1e-6)
    results: Any = profiler.profiler
    changes = [event for event in results.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    weights = sum(master.nbytes for master in worker.optimizer.masters)
    return weights + int(max(accumulate(event.nbytes() for event in changes)))


def check_speed(target: Target) -> CheckResult:
    """Measures both speeds after a warm-up. It fails only if they are not of the fast path."""
    workload = _Workload.choose(target)
    model, worker, packs = workload.start()
    worker.step([packs[:1]], lr=1e-6)
    metrics = step_metrics([worker.step([packs], lr=1e-6)])
    detail = f"training {metrics['perf/tokens_per_s']:,.0f} tokens/s"
    if metrics["perf/mfu"]:
        detail += f", MFU {metrics['perf/mfu']:.1%}"

    count, lengths = _GENERATED[target.device.type]
    config = Embedded(max_requests=count * len(lengths), memory_fraction=0.5)
    runner = choose_model_runner(model, config, 512, model_config=target.settings)
    scheduler = EmbeddedScheduler(runner, str)
    prompts = [workloads.random_ids(workload.sizes, 100, seed) for seed in range(count)]
    workloads.generate(scheduler, prompts, lengths)
    started = time.perf_counter()  # with a new cache and new graphs, as after each step of a run
    workloads.generate(scheduler, prompts, lengths)
    rate = count * sum(lengths) / (time.perf_counter() - started)
    detail += f"; generation {rate:,.0f} tokens/s ({workload})"
    return isinstance(runner, PagedRunner), detail

"""What a rank reports of a training step, and the metrics of all ranks together."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from xdapo.algo.loss import LossInputs, LossOutput

_TOKEN_MEANS = (
    "train/entropy",
    "train/clip_fraction",
    "train/tis_capped_fraction",
    "mismatch/abs_mean",
    "mismatch/fresh_abs_mean",
)


@dataclass
class UpdateStats:
    """This rank's part of one optimizer update."""

    loss: float = 0.0
    grad_norm: float = 0.0  # the whole model's
    tokens: int = 0
    clipped: int = 0
    max_log_ratio: float = 0.0


class StepStats:
    def __init__(self) -> None:
        self.updates: list[UpdateStats] = []  # those that were made
        self._current = UpdateStats()
        self.skipped = 0
        self.packs = 0
        self.tokens = 0  # in those packs, for each pass
        self.forward_tokens = 0  # run with no gradient, for old and reference log-probs
        self.optimizer_s = 0.0
        self.seconds = 0.0
        self.flops = 0.0  # that the model needs, without recomputation
        self.peak_flops: float | None = None  # per second, of the cards that share these packs
        self.peak_bytes = 0
        self.sums: defaultdict[str, float] = defaultdict(float)
        self.counts: defaultdict[str, int] = defaultdict(int)

    @torch.no_grad()
    def add_pack(
        self, inputs: LossInputs, output: LossOutput, before: Tensor | None, fresh: Tensor
    ) -> None:
        """Adds a pack. `before` is the trainer's log-probs before the step, if it has them."""
        if before is None:
            mismatch, fresh = inputs.engine[:0], fresh[:0]
        else:
            mismatch = (before - inputs.engine).abs()
        per_token = (inputs.entropy, output.clipped, output.capped, mismatch, mismatch[fresh])
        terms = ((f"train/{name}", values) for name, values in output.terms.items())
        for name, values in (*zip(_TOKEN_MEANS, per_token, strict=True), *terms):
            self.sums[name] += values.sum().item()
            self.counts[name] += len(values)
        update = self._current
        update.loss += output.loss.item()
        update.tokens += len(inputs.new)
        update.clipped += int(output.clipped.sum())
        update.max_log_ratio = max(
            update.max_log_ratio, (inputs.new - inputs.old).abs().max().item()
        )

    def end_update(self, grad_norm: float) -> None:
        if math.isfinite(grad_norm):
            self.updates.append(replace(self._current, grad_norm=grad_norm))
        else:
            self.skipped += 1
        self._current = UpdateStats()


def step_metrics(per_rank: list[StepStats]) -> dict[str, float | None]:
    """From one rank of each hand. A mean over nothing is None, never a made-up zero."""

    def mean(values: list[float], count: int) -> float | None:
        return math.fsum(values) / count if count else None

    updates = list(zip(*(microbatches.updates for microbatches in per_rank), strict=True))
    by_update: dict[str, float | None] = {}
    for index, parts in enumerate(updates):
        clipped = mean([part.clipped for part in parts], sum(part.tokens for part in parts))
        by_update[f"update/grad_norm/{index}"] = parts[0].grad_norm
        by_update[f"update/clip_fraction/{index}"] = clipped
        by_update[f"update/max_log_ratio/{index}"] = max(part.max_log_ratio for part in parts)
    every_part = [part for parts in updates for part in parts]
    seconds, peak_flops = (
        max(microbatches.seconds for microbatches in per_rank),
        per_rank[0].peak_flops,
    )
    flops = math.fsum(microbatches.flops for microbatches in per_rank) / len(per_rank)
    return {
        "train/updates": len(updates),
        "train/skipped_updates": per_rank[0].skipped,
        "train/packs": sum(microbatches.packs for microbatches in per_rank),
        "train/tokens": sum(microbatches.tokens for microbatches in per_rank),
        "train/forward_tokens": sum(microbatches.forward_tokens for microbatches in per_rank),
        "time/optimizer_s": max(microbatches.optimizer_s for microbatches in per_rank),
        "perf/tokens_per_s": sum(microbatches.tokens for microbatches in per_rank) / seconds,
        "perf/mfu": flops / seconds / peak_flops if peak_flops else None,
        "perf/peak_memory_gb": max(microbatches.peak_bytes for microbatches in per_rank) / 1e9,
        "train/loss": mean([part.loss for part in every_part], len(updates)),
        "train/grad_norm": mean([parts[0].grad_norm for parts in updates], len(updates)),
        "train/max_log_ratio": max((part.max_log_ratio for part in every_part), default=None),
        **{
            name: mean([h.sums[name] for h in per_rank], sum(h.counts[name] for h in per_rank))
            for name in dict.fromkeys(
                [*_TOKEN_MEANS, *(n for microbatches in per_rank for n in microbatches.sums)]
            )
        },
        **by_update,
    }

"""What a rank reports of a training step, and the metrics of all ranks together."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from xdapo.train.loss import LossInputs, LossOutput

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


def step_metrics(hands: list[StepStats]) -> dict[str, float | None]:
    """From one rank of each hand. A mean over nothing is None, never a made-up zero."""

    def mean(values: list[float], count: int) -> float | None:
        return math.fsum(values) / count if count else None

    updates = list(zip(*(hand.updates for hand in hands), strict=True))
    by_update: dict[str, float | None] = {}
    for index, parts in enumerate(updates):
        clipped = mean([part.clipped for part in parts], sum(part.tokens for part in parts))
        by_update[f"update/grad_norm/{index}"] = parts[0].grad_norm
        by_update[f"update/clip_fraction/{index}"] = clipped
        by_update[f"update/max_log_ratio/{index}"] = max(part.max_log_ratio for part in parts)
    every_part = [part for parts in updates for part in parts]
    seconds, peak_flops = max(hand.seconds for hand in hands), hands[0].peak_flops
    flops = math.fsum(hand.flops for hand in hands) / len(hands)
    return {
        "train/updates": len(updates),
        "train/skipped_updates": hands[0].skipped,
        "train/packs": sum(hand.packs for hand in hands),
        "train/tokens": sum(hand.tokens for hand in hands),
        "train/forward_tokens": sum(hand.forward_tokens for hand in hands),
        "time/optimizer_s": max(hand.optimizer_s for hand in hands),
        "perf/tokens_per_s": sum(hand.tokens for hand in hands) / seconds,
        "perf/mfu": flops / seconds / peak_flops if peak_flops else None,
        "perf/peak_memory_gb": max(hand.peak_bytes for hand in hands) / 1e9,
        "train/loss": mean([part.loss for part in every_part], len(updates)),
        "train/grad_norm": mean([parts[0].grad_norm for parts in updates], len(updates)),
        "train/max_log_ratio": max((part.max_log_ratio for part in every_part), default=None),
        **{
            name: mean([h.sums[name] for h in hands], sum(h.counts[name] for h in hands))
            for name in dict.fromkeys([*_TOKEN_MEANS, *(n for hand in hands for n in hand.sums)])
        },
        **by_update,
    }

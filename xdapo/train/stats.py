"""What a rank reports of a training step, and the metrics of all ranks together."""

import math
from collections import defaultdict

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


class StepStats:
    def __init__(self) -> None:
        self.losses: list[float] = []  # this rank's part of each update that was made
        self.grad_norms: list[float] = []
        self.skipped = 0
        self.packs = 0
        self.sums: defaultdict[str, float] = defaultdict(float)
        self.counts: defaultdict[str, int] = defaultdict(int)

    @torch.no_grad()
    def add_pack(
        self, inputs: LossInputs, output: LossOutput, entropy: Tensor, fresh: Tensor
    ) -> None:
        mismatch = (inputs.old - inputs.engine).abs()
        per_token = (entropy, output.clipped, output.capped, mismatch, mismatch[fresh])
        for name, values in zip(_TOKEN_MEANS, per_token, strict=True):
            self.sums[name] += values.sum().item()
            self.counts[name] += len(values)


def step_metrics(hands: list[StepStats]) -> dict[str, float | None]:
    """From one rank of each hand. A mean over nothing is None, never a made-up zero."""

    def mean(values: list[float], count: int) -> float | None:
        return math.fsum(values) / count if count else None

    updates = len(hands[0].grad_norms)
    return {
        "train/updates": updates,
        "train/skipped_updates": hands[0].skipped,
        "train/packs": sum(hand.packs for hand in hands),
        "train/loss": mean([loss for hand in hands for loss in hand.losses], updates),
        "train/grad_norm": mean(hands[0].grad_norms, updates),
        **{
            name: mean([h.sums[name] for h in hands], sum(h.counts[name] for h in hands))
            for name in _TOKEN_MEANS
        },
    }

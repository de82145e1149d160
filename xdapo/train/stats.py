"""What a training step reports."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from xdapo.train.loss import LossInputs, LossOutput


class StepStats:
    def __init__(self) -> None:
        self.losses: list[float] = []  # of each update that was made
        self.grad_norms: list[float] = []
        self.skipped = 0
        self._sums: defaultdict[str, float] = defaultdict(float)
        self._counts: defaultdict[str, int] = defaultdict(int)

    @torch.no_grad()
    def add_pack(
        self, inputs: LossInputs, output: LossOutput, entropy: Tensor, fresh: Tensor
    ) -> None:
        mismatch = (inputs.old - inputs.engine).abs()
        for name, values in {
            "train/entropy": entropy,
            "train/clip_fraction": output.clipped,
            "train/tis_capped_fraction": output.capped,
            "mismatch/abs_mean": mismatch,
            "mismatch/fresh_abs_mean": mismatch[fresh],
        }.items():
            self._sums[name] += values.sum().item()
            self._counts[name] += len(values)

    def metrics(self) -> dict[str, float | None]:
        """A mean over nothing is None, never a made-up zero."""
        means = {
            name: self._sums[name] / self._counts[name] if self._counts[name] else None
            for name in _TOKEN_MEANS
        }
        updates = len(self.losses)
        return {
            "train/updates": updates,
            "train/skipped_updates": self.skipped,
            "train/loss": math.fsum(self.losses) / updates if updates else None,
            "train/grad_norm": math.fsum(self.grad_norms) / updates if updates else None,
            **means,
        }


_TOKEN_MEANS = (
    "train/entropy",
    "train/clip_fraction",
    "train/tis_capped_fraction",
    "mismatch/abs_mean",
    "mismatch/fresh_abs_mean",
)

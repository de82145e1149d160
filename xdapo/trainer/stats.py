"""What a rank reports of a training step, and the metrics of all ranks together."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from xdapo.algo.loss import LossInputs, LossOutput
from xdapo.types import Metrics

# The means over tokens that every step reports, if only as None.
_TOKEN_MEANS = (
    "train/entropy",
    "train/clip_fraction",
    "train/tis_capped_fraction",
    "mismatch/abs_mean",
    "mismatch/fresh_abs_mean",
)


@dataclass
class UpdateStats:
    """Holds one rank's figures for one optimizer update."""

    loss: float = 0.0
    grad_norm: float = 0.0  # the whole model's
    tokens: int = 0
    clipped_tokens: int = 0
    max_log_ratio: float = 0.0


class StepStats:
    """Collects one rank's figures for a step, as sums that `step_metrics` joins over the ranks."""

    def __init__(self) -> None:
        self.updates: list[UpdateStats] = []  # those that were made
        self._current = UpdateStats()
        self.skipped_updates = 0  # all masked out, or with a gradient that is not finite
        self.packs = 0
        self.tokens = 0  # in those packs, for each pass
        self.forward_tokens = 0  # run with no gradient, for old log-probs and frozen models'
        self.optimizer_s = 0.0
        self.seconds = 0.0
        self.flops = 0.0  # that the model needs, without recomputation
        self.peak_flops: float | None = None  # per second, of the GPUs that run these packs
        self.peak_bytes = 0
        self.sums: defaultdict[str, float] = defaultdict(float)  # over tokens, by metric
        self.counts: defaultdict[str, int] = defaultdict(int)  # of the tokens in each sum

    @torch.no_grad()
    def add_pack(
        self,
        inputs: LossInputs,
        output: LossOutput,
        trainer_logprobs: Tensor | None,
        is_fresh: Tensor,
    ) -> None:
        """Adds a pack's figures to the current update.

        `trainer_logprobs` are from before the step, if the trainer has computed them. `is_fresh`
        marks the tokens that were sampled with those same weights.
        """
        if trainer_logprobs is None:
            mismatch = fresh_mismatch = inputs.rollout_logprobs[:0]
        else:
            mismatch = (trainer_logprobs - inputs.rollout_logprobs).abs()
            fresh_mismatch = mismatch[is_fresh]
        tensors = (inputs.entropy, output.clipped, output.capped, mismatch, fresh_mismatch)
        per_token = dict(zip(_TOKEN_MEANS, tensors, strict=True))
        per_token |= {f"train/{name}": values for name, values in output.terms.items()}
        for name, values in per_token.items():
            self.sums[name] += values.sum().item()
            self.counts[name] += len(values)
        update = self._current
        update.loss += output.loss.item()
        update.tokens += len(inputs.logprobs)
        update.clipped_tokens += int(output.clipped.sum())
        log_ratio = inputs.logprobs - inputs.old_logprobs
        update.max_log_ratio = max(update.max_log_ratio, log_ratio.abs().max().item())

    def end_update(self, grad_norm: float) -> None:
        """Records the current update, as skipped if its gradient was not finite."""
        if math.isfinite(grad_norm):
            self.updates.append(replace(self._current, grad_norm=grad_norm))
        else:
            self.skipped_updates += 1
        self._current = UpdateStats()


def step_metrics(by_rank: list[StepStats]) -> Metrics:
    """Returns a step's metrics, from the stats of each data-parallel rank.

    Pass only one rank of each sequence-parallel group, since all of them report the same tokens.
    """
    updates = list(zip(*(rank.updates for rank in by_rank), strict=True))  # [update][rank]
    all_parts = [part for parts in updates for part in parts]
    tokens = sum(rank.tokens for rank in by_rank)
    seconds = max(rank.seconds for rank in by_rank)
    flops = math.fsum(rank.flops for rank in by_rank) / len(by_rank)
    peak_flops = by_rank[0].peak_flops
    metrics: Metrics = {
        "train/updates": len(updates),
        "train/skipped_updates": by_rank[0].skipped_updates,
        "train/packs": sum(rank.packs for rank in by_rank),
        "train/tokens": tokens,
        "train/forward_tokens": sum(rank.forward_tokens for rank in by_rank),
        "time/optimizer_s": max(rank.optimizer_s for rank in by_rank),
        "perf/tokens_per_s": tokens / seconds,
        "perf/mfu": flops / seconds / peak_flops if peak_flops else None,
        "perf/peak_memory_gb": max(rank.peak_bytes for rank in by_rank) / 1e9,
        "train/loss": _mean([part.loss for part in all_parts], len(updates)),
        "train/grad_norm": _mean([parts[0].grad_norm for parts in updates], len(updates)),
        "train/max_log_ratio": max((part.max_log_ratio for part in all_parts), default=None),
    }
    summed = [name for rank in by_rank for name in rank.sums]
    for name in dict.fromkeys([*_TOKEN_MEANS, *summed]):
        count = sum(rank.counts[name] for rank in by_rank)
        metrics[name] = _mean([rank.sums[name] for rank in by_rank], count)
    for index, parts in enumerate(updates):
        clipped = _mean([part.clipped_tokens for part in parts], sum(part.tokens for part in parts))
        metrics[f"update/grad_norm/{index}"] = parts[0].grad_norm
        metrics[f"update/clip_fraction/{index}"] = clipped
        metrics[f"update/max_log_ratio/{index}"] = max(part.max_log_ratio for part in parts)
    return metrics


def _mean(sums: list[float], count: int) -> float | None:
    """Returns the total over `count`. A mean over nothing is None, never a made-up zero."""
    return math.fsum(sums) / count if count else None

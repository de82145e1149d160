"""Picks tokens from logits. A draw depends on its seed and position, never on the batch."""

import math

import torch
from torch import Tensor

from xdapo.engine.protocol import SamplingParams

_MASK = 2**64 - 1
_BLOCK = 256  # tokens


def uniform(seed: int, position: int) -> float:
    """Returns a number in [0, 1) from SplitMix64, which can jump straight to any position."""
    x = (seed + (position + 1) * 0x9E3779B97F4A7C15) & _MASK
    x = ((x ^ x >> 30) * 0xBF58476D1CE4E5B9) & _MASK
    x = ((x ^ x >> 27) * 0x94D049BB133111EB) & _MASK
    return ((x ^ x >> 31) >> 11) / 2**53


def sample(
    logits: Tensor, draws: list[float], sampling: SamplingParams, may_stop: bool
) -> tuple[Tensor, Tensor]:
    """Returns a token for each row of logits, and its log-prob.

    `draws` has a uniform number for each row. The log-prob is taken after the temperature, but
    before top-k, top-p and the ban on stop tokens, as the trainer computes it.
    """
    scaled = logits.float()
    if sampling.temperature not in (0, 1):
        scaled = scaled / sampling.temperature
    allowed = scaled
    bans_stops = not may_stop and len(sampling.stop_ids) > 0
    if bans_stops:
        stops = torch.tensor(list(sampling.stop_ids), device=logits.device)
        allowed = scaled.index_fill(1, stops, -torch.inf)
    probabilities = allowed.softmax(-1)
    if sampling.temperature == 0:
        tokens = probabilities.argmax(-1, keepdim=True)
    else:
        tokens = _draw_tokens(_top_k_top_p(probabilities, sampling), draws)
    if bans_stops:  # beside a stop token, the others' probabilities can round to zero
        return tokens[:, 0], scaled.log_softmax(-1).gather(1, tokens)[:, 0]
    return tokens[:, 0], probabilities.gather(1, tokens)[:, 0].log()


def _draw_tokens(weights: Tensor, draws: list[float]) -> Tensor:
    """Draws a token for each row in two stages: a block of the vocabulary, then a token in it."""
    blocks = weights.unflatten(1, (-1, math.gcd(weights.shape[1], _BLOCK)))
    quantiles = torch.tensor(draws, dtype=torch.float64, device=weights.device)[:, None]
    block, quantiles = _inverse_cdf(blocks.sum(-1), quantiles)
    inner, _ = _inverse_cdf(blocks.take_along_dim(block[:, :, None], 1)[:, 0], quantiles)
    return block * blocks.shape[2] + inner


def _inverse_cdf(weights: Tensor, quantiles: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the index at each row's quantile, and how far into that entry the quantile falls."""
    totals = weights.cumsum(-1, dtype=torch.float64)  # fp32 would round a long tail away
    points = totals[:, -1:] * quantiles
    indices = torch.searchsorted(totals, points, right=True).clamp_(max=weights.shape[1] - 1)
    beyond = (totals.gather(1, indices) - points) / weights.gather(1, indices)
    return indices, (1 - beyond).clamp_(0, 1 - 1e-12)


def _top_k_top_p(probabilities: Tensor, sampling: SamplingParams) -> Tensor:
    """Zeroes the probabilities outside the top k, and then outside the top p of what is left."""
    if sampling.top_k is None and sampling.top_p == 1:
        return probabilities
    vocabulary = probabilities.shape[1]
    top, order = probabilities.topk(min(sampling.top_k or vocabulary, vocabulary))
    if sampling.top_p < 1:
        totals = top.cumsum(-1)
        top = top.masked_fill(totals - top >= sampling.top_p * totals[:, -1:], 0)
    return torch.zeros_like(probabilities).scatter_(1, order, top)

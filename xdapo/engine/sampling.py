"""Picks tokens from logits. A draw depends on its seed and position, never on the batch."""

import math

import torch
from torch import Tensor

from xdapo.engine.protocol import Sampling

_MASK = 2**64 - 1
_BLOCK = 256  # tokens


def uniform(seed: int, position: int) -> float:
    """In [0, 1): the SplitMix64 generator, which can jump straight to any position."""
    x = (seed + (position + 1) * 0x9E3779B97F4A7C15) & _MASK
    x = ((x ^ x >> 30) * 0xBF58476D1CE4E5B9) & _MASK
    x = ((x ^ x >> 27) * 0x94D049BB133111EB) & _MASK
    return ((x ^ x >> 31) >> 11) / 2**53


def sample(
    logits: Tensor, draws: list[float], sampling: Sampling, may_stop: bool
) -> tuple[Tensor, Tensor]:
    """A token for each row, and its log-prob after the temperature but before any cut."""
    scaled = (
        logits.float() if sampling.temperature in (0, 1) else logits.float() / sampling.temperature
    )
    allowed = scaled
    if bans_stops := not may_stop and sampling.stop_ids:
        stops = torch.tensor(list(sampling.stop_ids), device=logits.device)
        allowed = scaled.index_fill(1, stops, -torch.inf)
    weights = allowed.softmax(-1)
    if sampling.temperature == 0:
        tokens = weights.argmax(-1, keepdim=True)
    else:
        tokens = _pick(_cut(weights, sampling), draws)
    if bans_stops:  # beside a stop token, the others' probabilities can round to zero
        return tokens[:, 0], scaled.log_softmax(-1).gather(1, tokens)[:, 0]
    return tokens[:, 0], weights.gather(1, tokens)[:, 0].log()


def _pick(weights: Tensor, draws: list[float]) -> Tensor:
    """By running totals: first a block of the vocabulary, then a token within that."""
    blocks = weights.unflatten(1, (-1, math.gcd(weights.shape[1], _BLOCK)))
    shares = torch.tensor(draws, dtype=torch.float64, device=weights.device)[:, None]
    block, shares = _locate(blocks.sum(-1), shares)
    inner, _ = _locate(blocks.take_along_dim(block[:, :, None], 1)[:, 0], shares)
    return block * blocks.shape[2] + inner


def _locate(weights: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """Where each row's running total passes that share of its sum, and how far into that entry."""
    totals = weights.cumsum(-1, dtype=torch.float64)  # fp32 would round a long tail away
    points = totals[:, -1:] * shares
    places = torch.searchsorted(totals, points, right=True).clamp_(max=weights.shape[1] - 1)
    beyond = (totals.gather(1, places) - points) / weights.gather(1, places)
    return places, (1 - beyond).clamp_(0, 1 - 1e-12)


def _cut(probabilities: Tensor, sampling: Sampling) -> Tensor:
    """Zero outside the top k, and then outside the top p of what is left."""
    if sampling.top_k is None and sampling.top_p == 1:
        return probabilities
    vocabulary = probabilities.shape[1]
    top, order = probabilities.topk(min(sampling.top_k or vocabulary, vocabulary))
    if sampling.top_p < 1:
        totals = top.cumsum(-1)
        top = top.masked_fill(totals - top >= sampling.top_p * totals[:, -1:], 0)
    return torch.zeros_like(probabilities).scatter_(1, order, top)

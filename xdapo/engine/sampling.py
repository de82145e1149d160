"""Picks tokens from logits. A draw depends on its seed and position, never on the batch."""

import torch
from torch import Tensor

from xdapo.engine.protocol import Sampling

_MASK = 2**64 - 1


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
    logprobs = torch.log_softmax(logits.float() / (sampling.temperature or 1.0), dim=-1)
    weights = logprobs
    if not may_stop and sampling.stop_ids:
        stops = torch.tensor(list(sampling.stop_ids), device=logits.device)
        weights = logprobs.index_fill(1, stops, -torch.inf).log_softmax(-1)
    if sampling.temperature == 0:
        tokens = weights.argmax(-1, keepdim=True)
    else:
        # Summed in fp64: in fp32 the long tail of a large vocabulary would be rounded away.
        totals = _cut(weights.exp(), sampling).cumsum(-1, dtype=torch.float64)
        points = totals[:, -1:] * totals.new_tensor(draws)[:, None]
        tokens = torch.searchsorted(totals, points, right=True).clamp_(max=logits.shape[1] - 1)
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0]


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

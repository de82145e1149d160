"""The chunked head in Triton: one pass over the logits in forward, and one in backward.

Forward takes a chunk of tokens with the whole vocabulary, since a softmax needs a whole row.
Backward knows each row's normaliser, so it takes all tokens with a block of the vocabulary. Each
row of the weight's gradient is then written once.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import linear

SCORE_TILE = {"tile_rows": 1, "tile_width": 4096}
GRADIENT_TILE = {"tile_rows": 8, "tile_width": 256}
WARPS = 8
_INTERPRETED_ROWS = 64  # the interpreter's time goes by the number of tiles, not by their size


def score_in_chunks(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperatures: Tensor,
    chunk_tokens: int,
) -> tuple[Tensor, Tensor]:
    """Returns each target's log-prob and the entropy there, from `chunk_tokens` rows at a time."""
    logprobs, entropy = _FusedHead.apply(
        hidden, weight, bias, targets.contiguous(), temperatures.contiguous(), chunk_tokens
    )
    return logprobs, entropy


@triton.jit
def score_kernel(  # type: ignore[no-untyped-def]
    logits,
    targets,
    temperatures,
    logprobs,
    entropy,
    normalisers,
    count,
    width: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_width: tl.constexpr,
):
    """Stores each row's target log-prob, entropy and log-sum-exp. `logits` is [count, width]."""
    # Rows past the end repeat the last one, so that they write what it writes.
    rows = tl.minimum(
        tl.program_id(0).to(tl.int64) * tile_rows + tl.arange(0, tile_rows), count - 1
    )
    starts = logits + rows * width
    temperature = tl.load(temperatures + rows)
    chosen = tl.load(starts + tl.load(targets + rows)).to(tl.float32) / temperature

    # An online softmax. With x = logit - largest, `total` sums exp(x) and `moment` x * exp(x).
    largest = chosen
    total = tl.zeros([tile_rows], tl.float32)
    moment = tl.zeros([tile_rows], tl.float32)
    for first in range(0, width, tile_width):
        columns = first + tl.arange(0, tile_width)[None, :]
        inside = columns < width
        tile = tl.load(starts[:, None] + columns, mask=inside, other=0.0).to(tl.float32)
        tile = tl.where(inside, tile / temperature[:, None], largest[:, None])
        new_largest = tl.maximum(largest, tl.max(tile, 1))
        x = tile - new_largest[:, None]
        weights = tl.where(inside, tl.exp(x), 0.0)
        decay = tl.exp(largest - new_largest)
        moment = decay * (moment + (largest - new_largest) * total) + tl.sum(weights * x, 1)
        total = decay * total + tl.sum(weights, 1)
        largest = new_largest

    log_total = tl.log(total)
    tl.store(logprobs + rows, chosen - largest - log_total)
    tl.store(entropy + rows, log_total - moment / total)
    tl.store(normalisers + rows, largest + log_total)


@triton.jit
def gradient_kernel(  # type: ignore[no-untyped-def]
    logits,
    targets,
    temperatures,
    logprobs,
    entropy,
    normalisers,
    d_logprobs,
    d_entropy,
    count,
    vocab_offset,
    width,
    tile_rows: tl.constexpr,
    tile_width: tl.constexpr,
):
    """Overwrites a block of logits, [count, width], with their gradient.

    The block's first column is the token `vocab_offset` of the vocabulary.
    """
    rows = tl.program_id(0).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)[:, None]
    columns = tl.program_id(1) * tile_width + tl.arange(0, tile_width)[None, :]
    inside = (rows < count) & (columns < width)
    pointers = logits + rows * width + columns
    rows = tl.minimum(rows, count - 1)

    temperature = tl.load(temperatures + rows)
    tile = tl.load(pointers, mask=inside, other=0.0).to(tl.float32)
    # A product of another shape may round a logit otherwise. That must not push a probability
    # past 1, nor disturb the target's, whose distance from 1 is its gradient.
    logp = tl.minimum(tile / temperature - tl.load(normalisers + rows), 0.0)
    is_target = vocab_offset + columns == tl.load(targets + rows)
    logp = tl.where(is_target, tl.load(logprobs + rows), logp)

    p = tl.exp(logp)
    gradient = tl.load(d_logprobs + rows) * (is_target.to(tl.float32) - p)
    gradient -= tl.load(d_entropy + rows) * p * (logp + tl.load(entropy + rows))
    tl.store(pointers, (gradient / temperature).to(logits.dtype.element_ty), mask=inside)


def _tile(sizes: dict[str, int], logits: Tensor) -> dict[str, int]:
    return sizes | {"tile_rows": _INTERPRETED_ROWS} if logits.is_cpu else sizes


def _score(logits: Tensor, *per_token: Tensor) -> None:
    (count, width), tile = logits.shape, _tile(SCORE_TILE, logits)
    grid = (triton.cdiv(count, tile["tile_rows"]),)
    score_kernel[grid](logits, *per_token, count, width, **tile, num_warps=WARPS)


def _into_gradient(logits: Tensor, vocab_offset: int, *per_token: Tensor) -> Tensor:
    (count, width), tile = logits.shape, _tile(GRADIENT_TILE, logits)
    grid = (triton.cdiv(count, tile["tile_rows"]), triton.cdiv(width, tile["tile_width"]))
    gradient_kernel[grid](logits, *per_token, count, vocab_offset, width, **tile, num_warps=WARPS)
    return logits


class _FusedHead(torch.autograd.Function):
    """Computes log-probs and entropy from hidden states. Backward computes the logits again."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperatures: Tensor,
        chunk_tokens: int,
    ) -> tuple[Tensor, Tensor]:
        logprobs, entropy, normalisers = (torch.empty_like(temperatures) for _ in range(3))
        per_token = targets, temperatures, logprobs, entropy, normalisers
        for start in range(0, len(hidden), chunk_tokens):
            rows = slice(start, start + chunk_tokens)
            _score(linear(hidden[rows], weight, bias), *(values[rows] for values in per_token))
        ctx.save_for_backward(hidden, weight, bias, *per_token)
        ctx.chunk_tokens = chunk_tokens
        return logprobs, entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_logprobs: Tensor, d_entropy: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, *per_token = ctx.saved_tensors
        per_token += [d_logprobs.contiguous(), d_entropy.contiguous()]
        _, needs_weight, needs_bias, *_ = ctx.needs_input_grad
        d_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        d_weight = torch.empty_like(weight) if needs_weight else None
        d_bias = torch.empty_like(bias) if needs_bias else None

        # A block holds as many logits as a chunk does, in whole tiles.
        tile_width = GRADIENT_TILE["tile_width"]
        tiles = ctx.chunk_tokens * len(weight) // (max(len(hidden), 1) * tile_width)
        block_width = max(tiles, 1) * tile_width
        for first in range(0, len(weight), block_width):
            block = slice(first, first + block_width)
            logits = linear(hidden, weight[block], None if bias is None else bias[block])
            d_logits = _into_gradient(logits, first, *per_token)
            d_hidden += d_logits @ weight[block]
            if d_weight is not None:
                torch.mm(d_logits.T, hidden, out=d_weight[block])
            if d_bias is not None:
                d_bias[block] = d_logits.sum(0)
            del logits, d_logits  # or they would live on beside the next block
        return d_hidden, d_weight, d_bias, None, None, None  # autograd casts to the inputs' dtypes

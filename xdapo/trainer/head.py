"""The chunked LM head: it gives log-probs and entropies, but never holds all the logits."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from xdapo.kernels.cpu.linear import fast_linear

_CPU_CACHE_ROWS = 16  # of logits, that the entropy takes at a time
_CPU_VOCABULARY_BLOCK = 256  # rows of the weight's gradient that are computed at a time


def score_in_chunks(
    hidden: Tensor, head: nn.Linear, targets: Tensor, temperatures: Tensor, chunk_tokens: int
) -> tuple[Tensor, Tensor]:
    """Returns each target's log-prob and the entropy at its position, as `score_logits` does.

    `hidden` is [tokens, hidden size], and the other tensors and both results are [tokens]. It holds
    only `chunk_tokens` rows of logits at a time.
    """
    logprobs, entropy = _ChunkedHead.apply(
        hidden, head.weight, head.bias, targets, temperatures, chunk_tokens
    )
    return logprobs, entropy


def _chunks(tokens: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, tokens, size)]


def _log_softmax(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, temperatures: Tensor
) -> Tensor:
    logits = fast_linear(hidden, weight, bias).float().div_(temperatures[:, None])
    return torch.log_softmax(logits, -1, out=logits)


def _entropy(logp: Tensor) -> Tensor:
    rows = _CPU_CACHE_ROWS if logp.is_cpu else len(logp)
    return -torch.cat([block.exp().mul_(block).sum(-1) for block in logp.split(rows)])


class _ChunkedHead(torch.autograd.Function):
    """Saves no logits for backward but the last chunk's, and computes the others again there."""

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
        logprobs = hidden.new_empty(len(hidden), dtype=torch.float32)
        entropy = torch.empty_like(logprobs)
        ctx.last_chunk = []  # its log-probs, until backward takes and overwrites them
        for rows in _chunks(len(hidden), chunk_tokens):
            ctx.last_chunk.clear()
            logp = _log_softmax(hidden[rows], weight, bias, temperatures[rows])
            ctx.last_chunk.append(logp)
            logprobs[rows] = logp.gather(1, targets[rows, None])[:, 0]
            entropy[rows] = _entropy(logp)
            del logp  # or it would live on beside the next chunk
        ctx.save_for_backward(hidden, weight, bias, targets, temperatures, entropy)
        ctx.chunk_tokens = chunk_tokens
        ctx.set_materialize_grads(False)  # an unused entropy then costs nothing in backward
        return logprobs, entropy

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, d_logprobs: Tensor | None, d_entropy: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, temperatures, entropy = ctx.saved_tensors
        if d_logprobs is None:
            d_logprobs = torch.zeros_like(entropy)
        d_hidden = torch.empty_like(hidden)
        trains_weight, d_weight = ctx.needs_input_grad[1], None
        if trains_weight and not len(hidden):  # FSDP expects a gradient of every rank
            d_weight = torch.zeros_like(weight)
        d_bias = None if bias is None else torch.zeros_like(bias, dtype=torch.float32)
        for rows in reversed(_chunks(len(hidden), ctx.chunk_tokens)):
            if ctx.last_chunk:
                logp = ctx.last_chunk.pop()
            else:
                logp = _log_softmax(hidden[rows], weight, bias, temperatures[rows])
            # d logp[target] = onehot - p, and d entropy = -p * (logp + entropy).
            logprob_scale = (d_logprobs[rows] / temperatures[rows])[:, None]
            if d_entropy is None:
                d_logits = logp.exp_().mul_(-logprob_scale)
            else:
                entropy_scale = (d_entropy[rows] / temperatures[rows])[:, None]
                d_logits = logp.exp()
                logp.add_(entropy[rows, None]).mul_(-entropy_scale).sub_(logprob_scale)
                d_logits.mul_(logp)
            d_logits.scatter_add_(1, targets[rows, None], logprob_scale)
            if d_bias is not None:
                d_bias += d_logits.sum(0)
            d_logits = d_logits.to(weight.dtype)
            d_hidden[rows] = fast_linear(d_logits, weight.T)
            if trains_weight:
                d_weight = _add_matmul(d_weight, d_logits.T, hidden[rows])
            del logp, d_logits
        return d_hidden, d_weight, d_bias, None, None, None  # autograd casts to the inputs' dtypes


def _add_matmul(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    """Adds `a @ b` to `total` in place, or starts it. It is in fp32 in every compute dtype."""
    if a.is_cpu:  # in blocks, since oneDNN copies what it reads and cannot add in place
        if total is None:
            total = a.new_zeros(len(a), b.shape[1], dtype=torch.float32)
        for rows in _chunks(len(a), _CPU_VOCABULARY_BLOCK):
            total[rows].add_(fast_linear(a[rows], b.T))
        return total
    if total is None:
        return (a @ b).float()
    return total.addmm_(a, b) if a.dtype == total.dtype else total.add_(a @ b)

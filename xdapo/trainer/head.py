"""From hidden states to the log-prob of each target token and the entropy at its position."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from xdapo.kernels.cpu.linear import fast_linear

_CPU_CACHE_ROWS = 16
_CPU_BLOCK_WORDS = 256


def score_in_chunks(
    hidden: Tensor, head: nn.Linear, targets: Tensor, temperatures: Tensor, chunk_tokens: int
) -> tuple[Tensor, Tensor]:
    """Returns what `score_logits` does, but holds only `chunk_tokens` rows of logits at a time."""
    logprobs, entropy = _ChunkedHead.apply(
        hidden, head.weight, head.bias, targets, temperatures, chunk_tokens
    )
    return logprobs, entropy


def _chunks(tokens: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, tokens, size)]


def _logprobs(hidden: Tensor, weight: Tensor, bias: Tensor | None, temperatures: Tensor) -> Tensor:
    logits = fast_linear(hidden, weight, bias).float().div_(temperatures[:, None])
    return torch.log_softmax(logits, -1, out=logits)


def _entropy(logp: Tensor) -> Tensor:
    rows = _CPU_CACHE_ROWS if logp.is_cpu else len(logp)
    return -torch.cat([block.exp().mul_(block).sum(-1) for block in logp.split(rows)])


class _ChunkedHead(torch.autograd.Function):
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
        ctx.last = []  # the last chunk's log-probs, which backward starts with
        for rows in _chunks(len(hidden), chunk_tokens):
            ctx.last.clear()
            ctx.last.append(logp := _logprobs(hidden[rows], weight, bias, temperatures[rows]))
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
        # Even with no tokens there is a gradient, which FSDP expects of every rank.
        d_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] and not len(hidden) else None
        d_bias = None if bias is None else torch.zeros_like(bias, dtype=torch.float32)
        for rows in reversed(_chunks(len(hidden), ctx.chunk_tokens)):
            arguments = hidden[rows], weight, bias, temperatures[rows]
            logp = ctx.last.pop() if ctx.last else _logprobs(*arguments)
            # d logp[target] = onehot - p, and d entropy = -p * (logp + entropy).
            pull = (d_logprobs[rows] / temperatures[rows])[:, None]
            if d_entropy is None:
                d_logits = logp.exp_().mul_(-pull)
            else:
                spread = (d_entropy[rows] / temperatures[rows])[:, None]
                d_logits = logp.exp().mul_(logp.add_(entropy[rows, None]).mul_(-spread).sub_(pull))
            d_logits.scatter_add_(1, targets[rows, None], pull)
            if d_bias is not None:
                d_bias += d_logits.sum(0)
            d_logits = d_logits.to(weight.dtype)
            d_hidden[rows] = fast_linear(d_logits, weight.T)
            if ctx.needs_input_grad[1]:
                d_weight = _add_product(d_weight, d_logits.T, hidden[rows])
            del logp, d_logits
        return d_hidden, d_weight, d_bias, None, None, None  # autograd casts to the inputs' dtypes


def _add_product(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    """The sum is in fp32, whatever the compute dtype."""
    if a.is_cpu:  # in blocks, since oneDNN copies what it reads and cannot add in place
        total = a.new_zeros(len(a), b.shape[1], dtype=torch.float32) if total is None else total
        for rows in _chunks(len(a), _CPU_BLOCK_WORDS):
            total[rows].add_(fast_linear(a[rows], b.T))
        return total
    if total is None:
        return (a @ b).float()
    return total.addmm_(a, b) if a.dtype == total.dtype else total.add_(a @ b)

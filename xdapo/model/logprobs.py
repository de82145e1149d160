"""The reference implementation of the head's last step: from logits to log-probs and entropy."""

import torch
from torch import Tensor


def score_logits(logits: Tensor, targets: Tensor, temperatures: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each target's log-prob and the entropy there, both [tokens].

    `logits` is [tokens, vocabulary], and autograd keeps tensors of that size for backward.
    """
    logprobs = torch.log_softmax(logits.float() / temperatures[:, None], dim=-1)
    entropy = -(logprobs.exp() * logprobs).sum(-1)
    return logprobs.gather(1, targets[:, None])[:, 0], entropy

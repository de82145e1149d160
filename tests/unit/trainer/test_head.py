"""The chunked LM head, against whole logits."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from xdapo.trainer.head import score_in_chunks


@pytest.mark.parametrize("chunk_tokens", [1, 4, 100])
@pytest.mark.parametrize(("uses_logprobs", "uses_entropy"), [(1, 0), (0, 1), (1, 1)])
def test_chunked_head_has_the_values_and_gradients_of_whole_logits(
    chunk_tokens, uses_logprobs, uses_entropy
):
    torch.manual_seed(0)
    head, hidden = torch.nn.Linear(8, 2500), torch.randn(11, 8, requires_grad=True)
    targets, temperatures, weights = (
        torch.randint(2500, (11,)),
        torch.rand(11) + 0.5,
        torch.randn(2, 11),
    )
    whole = torch.distributions.Categorical(logits=head(hidden) / temperatures[:, None])
    results = []
    for scores in (
        score_in_chunks(hidden, head, targets, temperatures, chunk_tokens),
        (whole.log_prob(targets), whole.entropy()),
    ):
        terms = zip(scores, weights, (uses_logprobs, uses_entropy), strict=True)
        loss = sum(score @ weight for score, weight, is_used in terms if is_used)
        inputs = [hidden, *head.parameters()]
        first = torch.autograd.grad(loss, inputs, retain_graph=True)
        results.append([*scores, *first, *torch.autograd.grad(loss, inputs)])
    torch.testing.assert_close(*results)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        sizes = [leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.elements = max([self.elements, *sizes])
        return result


def test_no_pass_of_the_head_makes_or_keeps_more_than_a_chunk_of_logits():
    tokens, vocabulary, chunk = 512, 1000, 16
    head, hidden = torch.nn.Linear(4, vocabulary), torch.randn(tokens, 4, requires_grad=True)
    kept = []
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda t: kept.append(t.numel()) or t, lambda t: t
    )
    with LargestTensor() as largest, hooks:
        targets = torch.randint(vocabulary, (tokens,))
        logprobs, entropy = score_in_chunks(hidden, head, targets, torch.ones(tokens), chunk)
        (logprobs + entropy).sum().backward()
    assert largest.elements == chunk * vocabulary
    assert sum(kept) < chunk * vocabulary

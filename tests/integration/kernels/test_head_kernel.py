"""The Triton head against a float64 reference, and its compiled form on each generation of GPU."""

import pytest
import torch
from cubin import Variant, compile_variants

pytestmark = pytest.mark.kernels

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def head():
    from xdapo.kernels.cuda import head

    return head


def inputs(tokens, vocabulary, scale=1.0):
    torch.manual_seed(tokens)
    leaves = torch.randn(tokens, 16) * scale, torch.randn(vocabulary, 16), torch.randn(vocabulary)
    targets = torch.randint(vocabulary, (tokens,))
    targets[-1:] = vocabulary - 1
    per_token = targets, torch.rand(tokens) + 0.3
    return [x.to(DEVICE).requires_grad_() for x in leaves], [x.to(DEVICE) for x in per_token]


def exact(hidden, weight, bias, targets, temperatures):
    logits = (hidden.double() @ weight.double().T + bias.double()) / temperatures[:, None]
    logp = logits - logits.logsumexp(-1, keepdim=True)
    return logp[range(len(logp)), targets], -(logp.exp() * logp).sum(-1)


def with_gradients(logprobs, entropy, leaves):
    factors = torch.linspace(-1, 2, len(logprobs), device=DEVICE)
    loss = (logprobs * factors + entropy * factors.flip(0)).sum()
    return [logprobs, entropy, *torch.autograd.grad(loss, leaves)]


@pytest.mark.parametrize("uses_gpu_tiles", [False, True])
@pytest.mark.parametrize(
    ("tokens", "vocabulary", "chunk", "scale"),
    [
        (0, 300, 4, 1),
        (1, 7, 4, 1),
        (13, 256, 13, 1),
        (70, 700, 9, 1),
        (5, 9001, 2, 1),
        (9, 300, 4, 30),
    ],
)
def test_values_and_gradients_are_exact(
    head, monkeypatch, uses_gpu_tiles, tokens, vocabulary, chunk, scale
):
    if uses_gpu_tiles:
        monkeypatch.setattr(head, "_tile", lambda sizes, _: sizes)
    leaves, per_token = inputs(tokens, vocabulary, scale)
    ours = with_gradients(*head.score_in_chunks(*leaves, *per_token, chunk), leaves)
    expected = with_gradients(*exact(*leaves, *per_token), leaves)
    for value, reference in zip(ours, expected, strict=True):
        assert value.shape == reference.shape
        assert (value - reference).norm() <= 1e-5 * scale * (1 + reference.norm())


def test_a_frozen_head_without_a_bias_still_passes_the_gradient_on(head):
    (hidden, weight, bias), per_token = inputs(11, 600)
    scores = head.score_in_chunks(hidden, weight.detach(), None, *per_token, 4)
    expected = exact(hidden, weight, 0 * bias, *per_token)
    ours, reference = (with_gradients(*each, [hidden])[-1] for each in (scores, expected))
    assert torch.allclose(ours, reference, atol=1e-4)


def test_both_kernels_compile_for_sm80_sm90_and_sm100_without_spills(head):
    per_token = dict.fromkeys(["temperatures", "logprobs", "entropy", "normalisers"], "*fp32")
    per_token |= {"targets": "*i64", "d_logprobs": "*fp32", "d_entropy": "*fp32"}
    variants = []
    for dtype in ("*bf16", "*fp32"):
        for vocabulary, size in ((151936, "i32:16"), (50257, "i32")):
            types = per_token | {"logits": dtype, "count": "i32", "vocab_offset": "i32:16"}
            variants += [
                Variant(
                    head.score_kernel, types, head.SCORE_TILE | {"width": vocabulary}, head.WARPS
                ),
                Variant(
                    head.gradient_kernel, types | {"width": size}, head.GRADIENT_TILE, head.WARPS
                ),
            ]
    usages = compile_variants(*variants)
    assert {usage.capability for usage in usages} == {80, 90, 100}
    assert not [usage for usage in usages if usage.spills or not usage.fits]

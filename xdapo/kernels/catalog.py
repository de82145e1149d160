"""Every fast operation, with its plain form and example inputs to compare the two on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from xdapo.kernels.cpu import training
from xdapo.kernels.cuda import experts, layers
from xdapo.model.attention import PackedAttention
from xdapo.model.backbone import key_shape, largest_size
from xdapo.model.layout import lay_out
from xdapo.model.logprobs import score_logits
from xdapo.model.paged_attention import example_inputs, paged_attention

# A fast operation, its plain form, and the arguments of both.
Case = tuple[Callable[..., Any], Callable[..., Any], tuple[Any, ...]]

# The compiler tunes a kernel for the first size that it sees, so on a GPU that must not be small.
_TOKENS = {"cuda": 1031, "cpu": 37}
_MAX_EXPERT_SIZE = 1024  # the check must fit beside an engine


@dataclass(frozen=True)
class Shapes:
    """The sizes of a model that its kernels depend on."""

    hidden: int
    inner: int
    heads: int
    key_heads: int
    head_size: int
    vocabulary: int
    epsilon: float
    top_k: int
    expert_size: int

    @classmethod
    def of(cls, config: Any) -> Self:
        config = config.get_text_config()
        inner = largest_size(config, "intermediate_size") or config.hidden_size
        key_heads, head_size = key_shape(config)
        return cls(
            hidden=config.hidden_size,
            inner=inner,
            heads=largest_size(config, "num_attention_heads"),
            key_heads=key_heads,
            head_size=head_size,
            vocabulary=config.vocab_size,
            epsilon=getattr(config, "rms_norm_eps", 1e-6),
            top_k=largest_size(config, "num_experts_per_tok") or 2,
            expert_size=largest_size(config, "moe_intermediate_size") or inner,
        )


class Examples:
    """Draws inputs from a generator of its own, which leaves the run's seed alone."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.tokens = _TOKENS[device.type]
        self.generator = torch.Generator(device).manual_seed(1)

    def constant(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.device)

    def leaf(self, *shape: int, scale: float = 1.0) -> Tensor:
        return (self.constant(*shape) * scale).to(self.dtype).requires_grad_()

    def weight(self, *shape: int) -> Tensor:
        return self.leaf(*shape, scale=shape[-1] ** -0.5)


def _plain_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)).to(x.dtype)


def _plain_rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]


def _plain_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate) * up


def _plain_experts(
    hidden: Tensor, chosen: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor
) -> Tensor:
    total = torch.zeros_like(hidden)
    for expert in range(len(down)):
        output = linear(_plain_swiglu(*linear(hidden, gate_up[expert]).chunk(2, -1)), down[expert])
        total = total + output * (weights * (chosen == expert)).sum(-1, keepdim=True)
    return total


def _plain_head(
    hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, temperatures: Tensor, _: int
) -> tuple[Tensor, Tensor]:
    return score_logits(linear(hidden, weight, bias), targets, temperatures)


def _plain_block(x: Tensor, norm: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    x = _plain_norm(x, norm, 1e-6)
    return linear(_plain_swiglu(linear(x, gate), linear(x, up)), down)


def _lean_block(x: Tensor, norm: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Any:
    if x.dtype == torch.float32:
        x = training.Norm.apply(x, norm, 1e-6)
    else:
        x = _plain_norm(x, norm, 1e-6)
    halves = (training.Linear.apply(x, weight, None) for weight in (gate, up))
    return training.GatedLinear.apply(*halves, down, None)


def _rms_norm(shapes: Shapes, draw: Examples) -> list[Case]:
    sizes = [(draw.tokens, shapes.hidden), (draw.tokens, shapes.heads, shapes.head_size)]
    inputs = [(draw.leaf(*size, scale=0.01), draw.leaf(size[-1]), shapes.epsilon) for size in sizes]
    return [(layers.rms_norm, _plain_norm, each) for each in inputs]


def _rotary(shapes: Shapes, draw: Examples) -> list[Case]:
    angles = draw.constant(draw.tokens, shapes.head_size // 2).repeat(1, 2)
    turn = angles.cos().to(draw.dtype), angles.sin().to(draw.dtype)
    return [
        (layers.rotary, _plain_rotary, (draw.leaf(draw.tokens, heads, shapes.head_size), *turn))
        for heads in (shapes.heads, shapes.key_heads)
    ]


def _swiglu(shapes: Shapes, draw: Examples) -> list[Case]:
    gate, up = (draw.leaf(draw.tokens, shapes.inner, scale=2.0) for _ in range(2))
    return [(layers.swiglu, _plain_swiglu, (gate, up))]


def _experts(shapes: Shapes, draw: Examples) -> list[Case]:
    count, size = shapes.top_k + 2, min(shapes.expert_size, _MAX_EXPERT_SIZE)
    scores = draw.constant(draw.tokens, count)
    scores[:, 1] = -torch.inf  # an expert with no tokens must get a zero gradient
    inputs = (
        draw.leaf(draw.tokens, shapes.hidden),
        scores.topk(shapes.top_k).indices,
        draw.leaf(draw.tokens, shapes.top_k),
        draw.weight(count, 2 * size, shapes.hidden),
        draw.weight(count, shapes.hidden, size),
    )
    return [(experts.run_experts, _plain_experts, inputs)]


def _head(shapes: Shapes, draw: Examples) -> list[Case]:
    from xdapo.kernels.cuda.head import score_in_chunks  # it needs Triton

    tokens, width, words = 45, 64, shapes.vocabulary
    targets = torch.linspace(0, words - 1, tokens, device=draw.device).long()
    temperatures = torch.linspace(0.6, 1.2, tokens, device=draw.device)
    parts = draw.leaf(tokens, width, scale=3.0), draw.weight(words, width), draw.leaf(words)
    return [(score_in_chunks, _plain_head, (*parts, targets, temperatures, 16))]


def _flash_attention(shapes: Shapes, draw: Examples) -> list[Case]:
    prompt = np.arange(150, dtype=np.int32)
    layout = lay_out([np.append(prompt, np.full(n, n, np.int32)) for n in (1, 70, 333)])
    [segments] = PackedAttention(layout, draw.device).slices
    heads = (shapes.heads, shapes.key_heads, shapes.key_heads)
    tensors = [draw.leaf(len(layout.ids), count, shapes.head_size) for count in heads]
    forms = segments.flash_attention, segments.masked_attention
    return [(*forms, (*tensors, shapes.head_size**-0.5, window)) for window in (None, 9)]


def _paged_attention(shapes: Shapes, draw: Examples) -> list[Case]:
    from xdapo.kernels.cuda import paged_attention as kernel  # it needs Triton

    sizes = shapes.heads, shapes.key_heads, shapes.head_size
    inputs = example_inputs(*sizes, draw.dtype, draw.device, draw.generator)
    return [(kernel.paged_attention, paged_attention, (*inputs, window)) for window in (None, 40)]


def _cpu_layers(shapes: Shapes, draw: Examples) -> list[Case]:
    weights = map(draw.weight, (48, 48, 32), (32, 32, 48))
    return [(_lean_block, _plain_block, (draw.leaf(draw.tokens, 32), draw.leaf(32), *weights))]


_MakeCases = Callable[[Shapes, Examples], list[Case]]

FUSED: dict[str, _MakeCases] = {
    "rms_norm": _rms_norm,
    "rotary": _rotary,
    "swiglu": _swiglu,
    "experts": _experts,
    "head": _head,
    "paged_attention": _paged_attention,
}
CATALOG = FUSED | {"flash_attention": _flash_attention, "cpu_layers": _cpu_layers}

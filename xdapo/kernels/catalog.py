"""Lists every kernel, with its reference implementation and random inputs to compare them on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig

from xdapo.kernels import reference
from xdapo.kernels.cpu import training
from xdapo.kernels.cuda import experts, layers
from xdapo.model.attention import PackedAttention
from xdapo.model.backbone import key_shape, largest_size
from xdapo.model.layout import lay_out
from xdapo.model.paged_attention import PAGE_SIZE, BlockTable, paged_attention

# A kernel, its reference implementation, and the arguments of both.
Case = tuple[Callable[..., Any], Callable[..., Any], tuple[Any, ...]]

# The compiler tunes a kernel for the first size that it sees, so on a GPU that must not be small.
_TOKENS = {"cuda": 1031, "cpu": 37}
_MAX_EXPERT_SIZE = 1024  # the check must fit beside an engine


@dataclass(frozen=True)
class Shapes:
    """Holds the sizes of a model that its kernels depend on."""

    hidden: int
    intermediate: int
    heads: int
    key_heads: int
    head_size: int
    vocabulary: int
    epsilon: float
    top_k: int
    expert_size: int

    @classmethod
    def of(cls, config: PreTrainedConfig) -> Self:
        config = config.get_text_config()
        intermediate = largest_size(config, "intermediate_size") or config.hidden_size
        key_heads, head_size = key_shape(config)
        return cls(
            hidden=config.hidden_size,
            intermediate=intermediate,
            heads=largest_size(config, "num_attention_heads"),
            key_heads=key_heads,
            head_size=head_size,
            vocabulary=config.vocab_size,
            epsilon=getattr(config, "rms_norm_eps", 1e-6),
            top_k=largest_size(config, "num_experts_per_tok") or 2,
            expert_size=largest_size(config, "moe_intermediate_size") or intermediate,
        )


class RandomInputs:
    """Draws inputs from a generator of its own, which leaves the run's seed alone."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.tokens = _TOKENS[device.type]
        self.generator = torch.Generator(device).manual_seed(1)

    def constant(self, *shape: int) -> Tensor:
        """Returns fp32 noise that needs no gradient."""
        return torch.randn(shape, generator=self.generator, device=self.device)

    def leaf(self, *shape: int, scale: float = 1.0) -> Tensor:
        """Returns noise in the dtype under test, whose gradient is compared too."""
        return (self.constant(*shape) * scale).to(self.dtype).requires_grad_()

    def weight(self, *shape: int) -> Tensor:
        """Returns a leaf that is scaled like a linear layer's weight."""
        return self.leaf(*shape, scale=shape[-1] ** -0.5)


def _cpu_mlp_block(x: Tensor, norm: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Any:
    """Computes `reference.mlp_block` with the CPU's training layers."""
    if x.dtype == torch.float32:
        x = training.Norm.apply(x, norm, 1e-6)
    else:
        x = reference.rms_norm(x, norm, 1e-6)
    halves = (training.Linear.apply(x, weight, None) for weight in (gate, up))
    return training.GatedLinear.apply(*halves, down, None)


def _rms_norm(shapes: Shapes, random: RandomInputs) -> list[Case]:
    sizes = [(random.tokens, shapes.hidden), (random.tokens, shapes.heads, shapes.head_size)]
    inputs = [
        (random.leaf(*size, scale=0.01), random.leaf(size[-1]), shapes.epsilon) for size in sizes
    ]
    return [(layers.rms_norm, reference.rms_norm, each) for each in inputs]


def _rotary(shapes: Shapes, random: RandomInputs) -> list[Case]:
    angles = random.constant(random.tokens, shapes.head_size // 2).repeat(1, 2)
    cos_sin = angles.cos().to(random.dtype), angles.sin().to(random.dtype)
    return [
        (
            layers.rotary,
            reference.rotary,
            (random.leaf(random.tokens, heads, shapes.head_size), *cos_sin),
        )
        for heads in (shapes.heads, shapes.key_heads)
    ]


def _swiglu(shapes: Shapes, random: RandomInputs) -> list[Case]:
    gate, up = (random.leaf(random.tokens, shapes.intermediate, scale=2.0) for _ in range(2))
    return [(layers.swiglu, reference.swiglu, (gate, up))]


def _experts(shapes: Shapes, random: RandomInputs) -> list[Case]:
    count, size = shapes.top_k + 2, min(shapes.expert_size, _MAX_EXPERT_SIZE)
    scores = random.constant(random.tokens, count)
    scores[:, 1] = -torch.inf  # an expert with no tokens must get a zero gradient
    inputs = (
        random.leaf(random.tokens, shapes.hidden),
        scores.topk(shapes.top_k).indices,
        random.leaf(random.tokens, shapes.top_k),
        random.weight(count, 2 * size, shapes.hidden),
        random.weight(count, shapes.hidden, size),
    )
    return [(experts.run_experts, reference.experts, inputs)]


def _head(shapes: Shapes, random: RandomInputs) -> list[Case]:
    from xdapo.kernels.cuda.head import score_in_chunks  # it needs Triton

    tokens, width, vocabulary = 45, 64, shapes.vocabulary
    targets = torch.linspace(0, vocabulary - 1, tokens, device=random.device).long()
    temperatures = torch.linspace(0.6, 1.2, tokens, device=random.device)
    parts = (
        random.leaf(tokens, width, scale=3.0),
        random.weight(vocabulary, width),
        random.leaf(vocabulary),
    )
    return [(score_in_chunks, reference.head, (*parts, targets, temperatures, 16))]


def _flash_attention(shapes: Shapes, random: RandomInputs) -> list[Case]:
    prompt = np.arange(150, dtype=np.int32)
    layout = lay_out([np.append(prompt, np.full(n, n, np.int32)) for n in (1, 70, 333)])
    [segments] = PackedAttention(layout, random.device).slices
    heads = (shapes.heads, shapes.key_heads, shapes.key_heads)
    tensors = [random.leaf(len(layout.ids), count, shapes.head_size) for count in heads]
    implementations = segments.flash_attention, segments.masked_attention
    return [(*implementations, (*tensors, shapes.head_size**-0.5, window)) for window in (None, 9)]


def paged_attention_inputs(
    heads: int,
    key_heads: int,
    head_size: int,
    dtype: torch.dtype,
    device: torch.device,
    generator: torch.Generator,
    lengths: tuple[int, ...] = (1, 16, 17, 100, 300, 700),
) -> tuple[Tensor, Tensor, Tensor, BlockTable, float]:
    """Returns random arguments for a `DecodeAttention`, all but the window.

    The pages are in no order, the rows share their first page, and every unused slot holds NaN.
    """

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=generator.device).to(device, dtype)

    counts = [-(-length // PAGE_SIZE) for length in lengths]
    total = 1 + sum(counts)
    order = 1 + torch.randperm(total - 1, generator=generator, device=generator.device)
    pages = torch.nn.utils.rnn.pad_sequence(list(order.split(counts)), batch_first=True)
    pages[:, 0] = order[0]
    table = BlockTable(
        pages.to(device, torch.int32), torch.tensor(lengths, device=device), PAGE_SIZE
    )
    positions = torch.arange(max(lengths), device=device).minimum(table.lengths[:, None] - 1)
    used = table.slots(positions).unique()
    cache = torch.full(
        (2, total * PAGE_SIZE, key_heads, head_size), torch.nan, dtype=dtype, device=device
    )
    cache[:, used] = random(2, len(used), key_heads, head_size)
    keys, values = cache.unflatten(1, (total, PAGE_SIZE))
    # Large queries make attention sharp. An even average of many values would hide a wrong key.
    return 3 * random(len(lengths), heads, head_size), keys, values, table, head_size**-0.5


def _paged_attention(shapes: Shapes, random: RandomInputs) -> list[Case]:
    from xdapo.kernels.cuda import paged_attention as kernel  # it needs Triton

    sizes = shapes.heads, shapes.key_heads, shapes.head_size
    inputs = paged_attention_inputs(*sizes, random.dtype, random.device, random.generator)
    return [(kernel.paged_attention, paged_attention, (*inputs, window)) for window in (None, 40)]


def _cpu_layers(shapes: Shapes, random: RandomInputs) -> list[Case]:
    x, norm = random.leaf(random.tokens, 32), random.leaf(32)
    gate, up, down = random.weight(48, 32), random.weight(48, 32), random.weight(32, 48)
    return [(_cpu_mlp_block, reference.mlp_block, (x, norm, gate, up, down))]


_MakeCases = Callable[[Shapes, RandomInputs], list[Case]]

# By the name of a kernel, the function that makes its cases.
FUSED: dict[str, _MakeCases] = {
    "rms_norm": _rms_norm,
    "rotary": _rotary,
    "swiglu": _swiglu,
    "experts": _experts,
    "head": _head,
    "paged_attention": _paged_attention,
}
CATALOG = FUSED | {"flash_attention": _flash_attention, "cpu_layers": _cpu_layers}

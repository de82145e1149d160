"""Compares a kernel with its reference implementation, allowing for the device's rounding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_MARGIN = 4  # times the noise floor
_SLACK = 1e-5  # for results that the reference happens to get exactly
_HIGHER = {torch.bfloat16: torch.float32, torch.float32: torch.float64}


@dataclass(frozen=True)
class Comparison:
    """Holds the relative error of the output or gradient that came closest to its limit."""

    error: float
    floor: float  # the reference implementation's own error, from rounding

    @property
    def limit(self) -> float:
        return _MARGIN * self.floor + _SLACK

    @property
    def ok(self) -> bool:
        return self.error <= self.limit

    def __str__(self) -> str:
        return f"relative error {self.error:.1e}, where rounding alone gives {self.floor:.1e}"


def compare(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    inputs: Sequence[Any],
    dtype: torch.dtype,
) -> Comparison:
    """Compares outputs, and the gradients of those inputs that require one.

    Errors are measured from the reference run in a higher precision. The noise floor is the error
    of the reference run in `dtype`.
    """
    with torch.inference_mode(False), torch.enable_grad():
        exact = _results(reference, [_cast(x, dtype, _HIGHER[dtype]) for x in inputs])
        results = zip(_results(kernel, inputs), _results(reference, inputs), exact, strict=True)
        comparisons = [
            Comparison(_error(actual, expected, order), _error(rounded, expected, order))
            for actual, rounded, expected in results
            for order in (2, torch.inf)  # the second shows a fault in a few elements
        ]
    return worst_of(comparisons)


def worst_of(comparisons: Sequence[Comparison]) -> Comparison:
    """Returns one that failed, if any did, and otherwise the one closest to its limit."""
    return max(comparisons, key=lambda each: (not each.ok, each.error / each.limit))


def _cast(value: Any, dtype: torch.dtype, higher: torch.dtype) -> Any:
    if isinstance(value, Tensor) and value.dtype == dtype:
        return value.detach().to(higher).requires_grad_(value.requires_grad)
    return value


def _results(function: Callable[..., Any], inputs: Sequence[Any]) -> list[Tensor]:
    """Returns the outputs, and then the gradients of a fixed random sum of them."""
    returned = function(*inputs)
    outputs = [returned] if isinstance(returned, Tensor) else list(returned)
    leaves = [x for x in inputs if isinstance(x, Tensor) and x.requires_grad]
    if not leaves:
        return outputs
    device = outputs[0].device
    generator = torch.Generator(device).manual_seed(0)
    # Rounded to bf16 first, so that every precision gets the same values.
    d_outputs = [
        torch.randn(x.shape, generator=generator, device=device).bfloat16().to(x.dtype)
        for x in outputs
    ]
    return [*(x.detach() for x in outputs), *torch.autograd.grad(outputs, leaves, d_outputs)]


def _error(value: Tensor, expected: Tensor, order: float) -> float:
    if value.shape != expected.shape:
        return torch.inf
    norm = torch.linalg.vector_norm
    return float(norm(value - expected, order) / norm(expected, order))

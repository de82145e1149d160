"""Compiles a short function of tensors into fused kernels that serve any number of tokens."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

_VARIANTS = 64  # of one function: there is one for each width, dtype and autograd mode


class CompiledRegion:
    """Wraps a function that `torch.compile` fuses. It has no gradient: backward is a region too.

    The first dimension of every matrix counts tokens, and may change without a new compilation.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    @cached_property
    def compiled(self) -> Callable[..., Any]:
        # One thread: a pool of compiler processes on every rank is not worth a few small kernels.
        options: dict[str, Any] = {"compile_threads": 1}
        return torch.compile(self.function, dynamic=False, fullgraph=True, options=options)

    def __call__(self, *arguments: Any) -> Any:
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        if has_torch_function(tensors):  # leaves routing replay's mode, which must not be traced
            return handle_torch_function(self, tensors, *arguments)
        if len(tensors[0]) < 2:  # the compiler would make a variant for each of these sizes
            return self.function(*arguments)
        with torch._dynamo.config.patch(recompile_limit=_VARIANTS):
            return self.compiled(*map(_prepare, arguments))


def _prepare(argument: Any) -> Any:
    """Returns the argument in the one form that the compiled code expects."""
    if not isinstance(argument, Tensor):
        return argument
    tensor = argument.contiguous().detach()
    if tensor.ndim > 1:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensor

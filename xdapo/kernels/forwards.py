"""Temporarily replaces modules' forward functions with faster ones."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

Forwards = dict[nn.Module, Callable[..., Any]]  # for each module, what runs as its `forward`


@contextmanager
def patch_forwards(forwards: Forwards) -> Iterator[None]:
    """Runs each module through its given function. Its hooks, FSDP's among them, still run."""
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module in forwards:
            del vars(module)["forward"]

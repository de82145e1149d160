"""Decides what runs when the whole model, on the fast path, differs from its own forward pass."""

import logging
from collections.abc import Callable

import torch

from xdapo.errors import InputError
from xdapo.kernels.selection import Kernels
from xdapo.model.probe import ProbeFailure

log = logging.getLogger(__name__)


def choose_path(
    user: str,
    probe: Callable[[Kernels], ProbeFailure | None],
    kernels: Kernels,
    device: torch.device,
    allow_fallback: bool,
    on_any_rank: Callable[[bool], bool] = bool,
) -> tuple[bool, Kernels]:
    """Returns whether the trainer or engine may batch sequences, and with which kernels.

    The fused kernels go first, and then batching. On a GPU, the second is so much slower that only
    a known architecture gets it unasked.
    """
    first = probe(kernels)
    if not on_any_rank(first is not None):
        return True, kernels
    failure = first
    if on_any_rank(kernels.fuses):
        failure = probe(kernels.without_fusion())
        if not on_any_rank(failure is not None):
            cause = first.cause if first else "they failed on another rank"
            log.warning("the %s runs this model without fused kernels: %s", user, cause)
            return True, kernels.without_fusion()

    failure = failure or ProbeFailure("the check failed on another rank", is_known=False)
    if device.type == "cuda" and not (failure.is_known or allow_fallback):
        raise InputError(
            f"the {user}'s fast path does not match this model on this GPU: {failure.cause}. "
            "Run `xdapo doctor` to test the machine, or set model.allow_fallback=true to run one "
            "sequence at a time, which is far slower"
        )
    log.warning(
        "the %s runs this model one sequence at a time, which is slower: %s", user, failure.cause
    )
    return False, kernels.without_fusion()

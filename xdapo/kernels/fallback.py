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

    If the probe fails, the fused kernels are given up first, and then batching. That fallback is so
    much slower on a GPU that only a known architecture gets it without `allow_fallback`. `user`
    names the caller in messages. `on_any_rank` is a collective "or", so that all ranks decide
    alike.
    """
    first_failure = probe(kernels)
    if not on_any_rank(first_failure is not None):
        return True, kernels
    failure = first_failure
    if on_any_rank(kernels.fuses):
        failure = probe(kernels.without_fusion())
        if not on_any_rank(failure is not None):
            cause = first_failure.cause if first_failure else "they failed on another rank"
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

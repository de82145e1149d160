"""The frozen policy that the KL term holds the trained one to."""

import copy
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from xdapo.model.lora import without_adapters
from xdapo.trainer.forward import Policy
from xdapo.trainer.packing import Pack


def frozen_copy(model: Any, dtype: torch.dtype) -> Any:
    weights = {
        id(parameter): nn.Parameter(parameter.detach().to(dtype, copy=True), requires_grad=False)
        for parameter in model.parameters()
    }
    return copy.deepcopy(model, weights)


@torch.no_grad()
def reference_logprobs(policy: Policy, frozen: Policy | None, pack: Pack) -> Tensor:
    """With no `frozen` copy, the policy's base serves. Either chooses its own experts."""
    with nullcontext() if frozen else without_adapters(policy.model):
        logprobs: Tensor = (frozen or policy)(pack, replays_routes=False).logprobs
    return logprobs

"""The frozen reference model that the KL term holds the policy to."""

import copy

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from xdapo.model.lora import without_adapters
from xdapo.trainer.forward import Policy, PolicyOutput
from xdapo.trainer.packing import Pack


def frozen_copy(model: PreTrainedModel, dtype: torch.dtype) -> PreTrainedModel:
    """Returns a copy of the model whose parameters are frozen, and cast as they are copied."""
    memo = {
        id(parameter): nn.Parameter(parameter.detach().to(dtype, copy=True), requires_grad=False)
        for parameter in model.parameters()
    }
    return copy.deepcopy(model, memo)


@torch.no_grad()
def reference_logprobs(policy: Policy, frozen: Policy | None, pack: Pack) -> Tensor:
    """Returns a pack's log-probs under `frozen`, or else under the policy without its adapters.

    The reference chooses its own experts, even under routing replay.
    """
    output: PolicyOutput
    if frozen:
        output = frozen(pack, replays_routes=False)
    else:
        with without_adapters(policy.model):
            output = policy(pack, replays_routes=False)
    return output.logprobs

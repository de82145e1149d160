"""Loads a frozen model such as a teacher onto the trainer's devices, and scores packs with it."""

import copy
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from xdapo.config import PolicyLoss, Teacher, Trainer
from xdapo.model.backbone import decoder_layers
from xdapo.model.source import find_model
from xdapo.trainer.forward import Policy, PolicyOutput
from xdapo.trainer.fsdp import loading_device, reshard, shard
from xdapo.trainer.packing import Pack
from xdapo.trainer.parallel_dims import ParallelDims
from xdapo.trainer.samples import Sample


def load_frozen(
    config: Teacher,
    trainer: Trainer,
    loss: PolicyLoss,
    dtype: torch.dtype,
    dims: ParallelDims,
    is_sharded: bool,
) -> Policy:
    """Returns the model in `dtype`, sharded or offloaded."""
    source = find_model(config.as_model())
    stored = source.stored_weights() if is_sharded else None
    model = source.load_weights(loading_device(stored, dims), dtype)
    policy = Policy(
        model.requires_grad_(False),
        loss.replace(critic=None),
        trainer.pack_tokens,
        dims.sequence_parallel_group,
    )
    if is_sharded:
        shard(policy, dims, dtype, config.is_offloaded(trainer), stored)
    elif config.is_offloaded(trainer):
        _offload_layers(model, dims.device)
    else:
        policy.to(dims.device)
    return policy


def _offload_layers(model: PreTrainedModel, device: torch.device) -> None:
    """Moves a model to the device, except that a layer's weights are there only while it runs."""
    layers = decoder_layers(model)
    on_host = {weight: weight.data for layer in layers for weight in layer.parameters()}
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor not in on_host:
            tensor.data = tensor.data.to(device)

    def fetch(layer: nn.Module, *_: object) -> None:
        for weight in layer.parameters():
            weight.data = on_host[weight].to(device, copy=True)

    def release(layer: nn.Module, *_: object) -> None:
        for weight in layer.parameters():
            weight.data = on_host[weight]

    for layer in layers:
        layer.register_forward_pre_hook(fetch)
        layer.register_forward_hook(release, always_call=True)


@torch.no_grad()
def frozen_logprobs(policy: Policy, pack: Pack) -> Tensor:
    """Returns a pack's log-probs under a frozen model, which chooses its own experts."""
    last_id = policy.model.config.get_text_config().vocab_size - 1
    samples = [_within_vocabulary(sample, last_id) for sample in pack.samples]
    output: PolicyOutput = policy(replace(pack, samples=samples), replays_routes=False)
    reshard(policy)  # or its embeddings and head would stay gathered through the updates
    return output.logprobs


def _within_vocabulary(sample: Sample, last_id: int) -> Sample:
    """Replaces the ids that only the student has. They are padding, and stand for no text."""
    rollout = copy.copy(sample.rollout)
    rollout.ids = np.minimum(rollout.ids, last_id)
    return replace(sample, prompt=np.minimum(sample.prompt, last_id), rollout=rollout)

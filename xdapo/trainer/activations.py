"""Activation checkpointing: chosen decoder layers keep only their input, and run again."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from transformers import PreTrainedModel

from xdapo.model.backbone import decoder_layers

log = logging.getLogger(__name__)


def enable_checkpointing(model: PreTrainedModel) -> list[nn.Module]:
    """Prepares the model for `checkpointing`, and returns the layers that it can be given."""
    layers = decoder_layers(model)
    if not layers or not model.supports_gradient_checkpointing:
        log.warning("this model cannot checkpoint activations, so training keeps them all")
        return []
    # Renamed within the releases of transformers that we support.
    enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
    enable({"use_reentrant": False})
    return layers


@contextmanager
def checkpointing(layers: list[nn.Module]) -> Iterator[None]:
    """Checkpoints these layers in the forward passes of the block."""
    # A layer recomputes only in training mode. Its children stay out of it: dropout is off.
    for layer in layers:
        layer.training = True
    try:
        yield
    finally:
        for layer in layers:
            layer.training = False

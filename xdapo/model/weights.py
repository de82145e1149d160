"""What counts as a model's weights, and what a checkpoint on disk calls them."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import TYPE_CHECKING

from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_LAYER = re.compile(r".*?\.\d+\.|.*")  # a name up to its layer's index, or all of it


def named_weights(model: nn.Module) -> dict[str, Tensor]:
    """Returns the parameters, tied ones once, and the saved buffers, such as a router's bias.

    They are named as in a model without adapters, which are left out.
    """
    parameters = {plain_name(name): weight for name, weight in model.named_parameters()}
    own = {name: weight for name, weight in parameters.items() if ".lora_" not in name}
    return own | saved_buffers(model)


def is_head_tied(model: "PreTrainedModel") -> bool:
    """Returns whether the head and the embeddings are one tensor."""
    return model.get_output_embeddings().weight is model.get_input_embeddings().weight


def plain_name(name: str) -> str:
    """Returns the name that a weight had before its layer got an adapter."""
    return name.replace(".base_layer.", ".")


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Returns the buffers that are part of a saved model, by name."""
    saved = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in saved}


def as_in_checkpoint(
    model: "PreTrainedModel", weights: Iterable[tuple[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    """Yields the weights with the names and shapes that they have on disk.

    Transformers renames and fuses some on loading. This undoes that, a layer at a time.
    """
    for layer in by_layer(weights):
        yield from revert_weight_conversion(model, layer).items()


def by_layer(weights: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """Yields each layer's weights together, and each weight outside the layers alone."""
    for _, layer in groupby(weights, key=lambda item: _LAYER.findall(item[0])[0]):
        yield dict(layer)


def assign(root: nn.Module, path: str, tensor: Tensor) -> None:
    """Replaces the parameter or buffer with this dotted name."""
    owner, _, name = path.rpartition(".")
    setattr(root.get_submodule(owner), name, tensor)

"""The interface of an engine's backend, which holds the model and takes new weights."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from xdapo.config import VLLM, Embedded, Model
from xdapo.engine.serving import Scheduler
from xdapo.model.checksum import Checksums

# Yields the trainer's named tensors, given a worker's index within its engine and its device.
WeightSource = Callable[[int, torch.device], Iterator[tuple[str, Tensor]]]


@dataclass(frozen=True)
class EngineSetup:
    """Holds all that is needed to build a backend, in this process or in another."""

    model: Model
    config: Embedded | VLLM
    dtype: torch.dtype
    on_gpu: bool
    is_colocated: bool  # whether it shares its devices with the trainer
    max_length: int  # tokens of a prompt and its response together
    has_temperature: bool  # whether training samples at a temperature other than 1
    records_routes: bool = False  # whether to return each token's experts, for routing replay


class EngineBackend(Protocol):
    """Owns the model that an engine generates from. On one device it may be the trainer's."""

    @property
    def scheduler(self) -> Scheduler:
        """The scheduler that runs requests on this model."""

    def sleep(self) -> None:
        """Frees what it can of its devices' memory, until it next gets weights."""

    def load(self, source: WeightSource) -> list[Checksums]:
        """Replaces the weights, drops all caches, and returns each worker's weight checksums."""

"""An engine's model, and how it takes new weights. On one device it may be the trainer's own."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from xdapo.config import VLLM, Embedded, Model
from xdapo.engine.serving import Scheduler
from xdapo.model.checksum import Checksums

# Given a worker's index within its engine and its device: the trainer's tensors, by name.
WeightSource = Callable[[int, torch.device], Iterator[tuple[str, Tensor]]]


@dataclass(frozen=True)
class EngineSetup:
    model: Model
    config: Embedded | VLLM
    dtype: torch.dtype
    on_gpu: bool
    is_colocated: bool
    max_length: int
    has_temperature: bool  # other than 1, in training
    records_routes: bool = False


class EngineBackend(Protocol):
    @property
    def batcher(self) -> Scheduler: ...

    def sleep(self) -> None:
        """Frees what it can of its devices' memory, until the next `load`."""

    def load(self, source: WeightSource) -> list[Checksums]:
        """Replaces the weights and drops all caches. Returns what each worker took in."""

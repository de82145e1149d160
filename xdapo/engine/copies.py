"""An engine's model, and how it takes new weights. On one device it may be the trainer's own."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from xdapo.config import VLLM, Embedded, Model
from xdapo.engine.batcher import Batcher
from xdapo.engine.embedded import choose_decoder
from xdapo.engine.int8 import quantize_layers
from xdapo.engine.job import Decode
from xdapo.engine.serving import Stepper
from xdapo.model.checksum import Checksums, checksum
from xdapo.model.weights import named_weights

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


class EngineCopy(Protocol):
    @property
    def batcher(self) -> Stepper: ...

    def sleep(self) -> None:
        """Frees what it can of its devices' memory, until the next `load`."""

    def load(self, source: WeightSource) -> list[Checksums]:
        """Replaces the weights and drops all caches. Returns what each worker took in."""


class EmbeddedCopy:
    def __init__(
        self,
        model: Any,
        config: Embedded,
        max_length: int,
        decode: Decode,
        records_routes: bool = False,
        settings: Model | None = None,
    ) -> None:
        self._model = model
        decoder = choose_decoder(model, config, max_length, records_routes, settings)
        self.batcher = Batcher(decoder, decode)
        self._quantized = quantize_layers(model) if config.quantization else {}

    def sleep(self) -> None:
        self.batcher.clear()
        torch.cuda.empty_cache()

    @torch.no_grad()
    def load(self, source: WeightSource) -> list[Checksums]:
        self.batcher.clear()
        weights, sums = named_weights(self._model), {}
        for name, tensor in source(0, self._model.device):
            if name in self._quantized:
                self._quantized[name].load(tensor)
                sums[name] = checksum(tensor)
            elif weights[name].dtype == tensor.dtype:
                weights[name].copy_(tensor)
            else:  # loading in bf16 rounds what the trainer does not, and the reverse
                weights[name].data = tensor
        # Read back from the model: a head that should be tied, and is not, shows as one too many.
        return [sums | {name: checksum(own) for name, own in named_weights(self._model).items()}]

"""Chooses how the embedded engine runs a transformers model."""

import logging
from functools import partial
from typing import Any

import torch
from torch import Tensor

from xdapo.config import Embedded, Model
from xdapo.engine.backend import WeightSource
from xdapo.engine.embedded.batcher import Batcher
from xdapo.engine.embedded.decoders import BatchedDecoder, Decoder, PlainDecoder
from xdapo.engine.int8 import quantize_layers
from xdapo.engine.job import Decode
from xdapo.kernels.cpu.generation import packed_forwards
from xdapo.kernels.fallback import choose_path
from xdapo.kernels.forwards import Forwards
from xdapo.kernels.selection import Kernels, select_kernels
from xdapo.model.checksum import Checksums, checksum
from xdapo.model.probe import ProbeFailure, probe
from xdapo.model.routing import expert_blocks
from xdapo.model.weights import named_weights
from xdapo.types import Ids

log = logging.getLogger(__name__)


def choose_decoder(
    model: Any,
    config: Embedded,
    max_length: int,
    records_routes: bool = False,
    settings: Model | None = None,
) -> Decoder:
    """Returns the fastest decoder that computes this model, with the kernels that pass."""
    settings, device = settings or Model(), model.device

    def forwards(kernels: Kernels) -> Forwards:
        if kernels.fuses or settings.kernels == "plain":
            return kernels.forwards(model)
        return packed_forwards(model)

    def batched(kernels: Kernels, *arguments: Any) -> BatchedDecoder:
        attend = kernels.decode_attention()
        return BatchedDecoder(model, *arguments, attend=attend, forwards=partial(forwards, kernels))

    def probe_with(kernels: Kernels) -> ProbeFailure | None:
        @torch.inference_mode()  # as the engine runs, or the compiler would start over there
        def last_logits(sequences: list[Ids]) -> Tensor:
            decoder = batched(kernels, len(sequences), max(map(len, sequences)), 1.0)
            decoder.add([sequence[:-1] for sequence in sequences])
            return decoder.advance(list(range(len(sequences))), [int(s[-1]) for s in sequences])

        return probe(model, last_logits)

    kernels = select_kernels(model, settings.kernels, device, model.dtype, ["paged_attention"])
    batches, kernels = choose_path("engine", probe_with, kernels, device, settings.allow_fallback)
    if not batches:
        return PlainDecoder(model, config.max_requests, records_routes)
    fraction = config.resolved_memory_fraction
    decoder = batched(kernels, config.max_requests, max_length, fraction, records_routes)
    # A graph cannot follow what the data decide: which experts run, or plain attention's buckets.
    is_static = "paged_attention" in kernels.names and not expert_blocks(model)
    wants_graphs = config.cuda_graphs and device.type == "cuda"
    decoder.uses_graphs = wants_graphs and is_static
    if wants_graphs and not is_static:
        log.info("no CUDA graphs: they need a dense model and the paged attention kernel")
    return decoder


class EmbeddedBackend:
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

"""Chooses how the embedded engine runs a transformers model."""

import logging
from functools import partial
from typing import Any

import torch
from torch import Tensor

from xdapo.config import Embedded, Model
from xdapo.engine.decoders import BatchedDecoder, Decoder, PlainDecoder
from xdapo.kernels.cpu.generation import packed_forwards
from xdapo.kernels.fallback import choose_path
from xdapo.kernels.forwards import Forwards
from xdapo.kernels.selection import Kernels, select_kernels
from xdapo.model.probe import ProbeFailure, probe
from xdapo.model.routing import expert_blocks
from xdapo.rollout import Ids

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

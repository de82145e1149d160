"""Chooses how the embedded engine runs a transformers model."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from xdapo.config import Embedded
from xdapo.engine.decoders import BatchedDecoder, Decoder, PlainDecoder
from xdapo.kernels.fallback import choose_path
from xdapo.kernels.forwards import Forwards
from xdapo.kernels.selection import Kernels
from xdapo.model.paged_attention import DecodeAttention, paged_attention
from xdapo.model.probe import probe
from xdapo.model.routing import expert_blocks
from xdapo.rollout import Ids


def choose_decoder(
    model: Any,
    config: Embedded,
    max_length: int,
    records_routes: bool = False,
    *,
    attend: DecodeAttention = paged_attention,
    forwards: Callable[[], Forwards] | None = None,
) -> Decoder:
    """Returns a `BatchedDecoder`, with `attend` and `forwards`, if that computes this model."""
    batched = partial(BatchedDecoder, model, attend=attend, forwards=forwards)

    def last_logits(sequences: list[Ids]) -> Tensor:
        decoder = batched(len(sequences), max(map(len, sequences)), 1.0)
        decoder.add([sequence[:-1] for sequence in sequences])
        return decoder.advance(list(range(len(sequences))), [int(s[-1]) for s in sequences])

    if not choose_path(
        "engine", lambda _: probe(model, last_logits), Kernels(), model.device, True
    )[0]:
        return PlainDecoder(model, config.max_requests, records_routes)
    fraction = config.resolved_memory_fraction
    decoder = batched(config.max_requests, max_length, fraction, records_routes)
    # A graph cannot follow what the data decide: which experts run, or plain attention's buckets.
    is_static = attend is not paged_attention and not expert_blocks(model)
    can_graph = model.device.type == "cuda" and is_static
    decoder.uses_graphs = config.cuda_graphs and can_graph
    return decoder

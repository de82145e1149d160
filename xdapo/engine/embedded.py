"""Chooses how the embedded engine runs a transformers model."""

from typing import Any

from torch import Tensor

from xdapo.config import Embedded
from xdapo.engine.decoders import BatchedDecoder, Decoder, PlainDecoder
from xdapo.kernels.fallback import choose_path
from xdapo.kernels.selection import Kernels
from xdapo.model.probe import probe
from xdapo.model.routing import expert_blocks
from xdapo.rollout import Ids


def choose_decoder(
    model: Any, config: Embedded, max_length: int, records_routes: bool = False
) -> Decoder:
    def last_logits(sequences: list[Ids]) -> Tensor:
        decoder = BatchedDecoder(model, len(sequences), max(map(len, sequences)), 1.0)
        decoder.add([sequence[:-1] for sequence in sequences])
        return decoder.advance(list(range(len(sequences))), [int(s[-1]) for s in sequences])

    if not choose_path(
        "engine", lambda _: probe(model, last_logits), Kernels(), model.device, True
    )[0]:
        return PlainDecoder(model, config.max_requests, records_routes)
    decoder = BatchedDecoder(
        model, config.max_requests, max_length, config.resolved_memory_fraction, records_routes
    )
    # What experts run depends on the tokens, which a graph cannot follow.
    can_graph = model.device.type == "cuda" and not expert_blocks(model)
    decoder.uses_graphs = config.cuda_graphs and can_graph
    return decoder

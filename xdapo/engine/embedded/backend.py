"""The embedded engine's backend: a transformers model, its scheduler, and its weight updates.

At start-up it probes the model, to choose between the paged runner and the fallback.
"""

import logging
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from xdapo.config import Embedded, Model
from xdapo.engine.backend import WeightSource
from xdapo.engine.embedded.model_runner import FallbackRunner, ModelRunner, NoRunner, PagedRunner
from xdapo.engine.embedded.scheduler import EmbeddedScheduler
from xdapo.engine.int8 import Int8Linear, quantize_layers
from xdapo.engine.stop_strings import Detokenize
from xdapo.kernels.cpu.generation import cpu_generation_forwards
from xdapo.kernels.fallback import choose_path
from xdapo.kernels.forwards import Forwards
from xdapo.kernels.selection import Kernels, select_kernels
from xdapo.model.checksum import Checksums, checksum
from xdapo.model.probe import ProbeFailure, probe
from xdapo.model.routing import expert_blocks
from xdapo.model.weights import named_weights
from xdapo.types import Ids

log = logging.getLogger(__name__)


class EmbeddedBackend:
    """Implements `EngineBackend` for a model in this process, which it quantizes if asked to.

    Without `has_weights` it can serve, and probes the model, only after the first `load`.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        config: Embedded,
        max_length: int,
        detokenize: Detokenize,
        records_routes: bool = False,
        model_config: Model | None = None,
        has_weights: bool = True,
    ) -> None:
        self._model = model
        self._config = config
        self._choose_runner = partial(
            choose_model_runner, model, config, max_length, records_routes, model_config
        )
        self._quantized: dict[str, Int8Linear] = {}
        self._is_ready = False
        self.scheduler = EmbeddedScheduler(NoRunner(model, max_rows=1), detokenize)
        if has_weights:
            self._get_ready()
        else:  # it compiles and checks the kernels now, when a start's longer time limit holds
            _select_kernels(model, model_config or Model())

    def _get_ready(self) -> None:
        self.scheduler.use_runner(self._choose_runner())
        if self._config.quantization:
            self._quantized = quantize_layers(self._model)
        self._is_ready = True

    def sleep(self) -> None:
        self.scheduler.clear()
        torch.cuda.empty_cache()

    @torch.no_grad()
    def load(self, source: WeightSource) -> list[Checksums]:
        self.scheduler.clear()
        weights = named_weights(self._model)
        checksums: Checksums = {}
        for name, tensor in source(0, self._model.device):
            if name in self._quantized:
                self._quantized[name].set_weight(tensor)
                checksums[name] = checksum(tensor)
            elif weights[name].dtype == tensor.dtype:
                weights[name].copy_(tensor)
            else:  # take the trainer's dtype, so that both round the same weights
                weights[name].data = tensor
        # Read back from the model: a head that should be tied, and is not, shows as one too many.
        for name, weight in named_weights(self._model).items():
            checksums[name] = checksum(weight)
        if not self._is_ready:
            self._get_ready()
        return [checksums]


def _select_kernels(model: PreTrainedModel, config: Model) -> Kernels:
    return select_kernels(model, config.kernels, model.device, model.dtype, ["paged_attention"])


def choose_model_runner(
    model: PreTrainedModel,
    config: Embedded,
    max_length: int,
    records_routes: bool = False,
    model_config: Model | None = None,
) -> ModelRunner:
    """Returns the fastest runner that is right for this model, with the kernels that pass."""
    model_config, device = model_config or Model(), model.device

    def forwards(kernels: Kernels) -> Forwards:
        if kernels.fuses or model_config.kernels == "plain":
            return kernels.forwards(model)
        return cpu_generation_forwards(model)

    def probe_with(kernels: Kernels) -> ProbeFailure | None:
        @torch.inference_mode()  # as the engine runs, or the compiler would start over there
        def last_logits(sequences: list[Ids]) -> Tensor:
            runner = PagedRunner(
                model,
                max_rows=len(sequences),
                max_length=max(map(len, sequences)),
                memory_fraction=1.0,
                attend=kernels.decode_attention(),
                forwards=partial(forwards, kernels),
            )
            runner.prefill([sequence[:-1] for sequence in sequences])
            return runner.decode(list(range(len(sequences))), [int(s[-1]) for s in sequences])

        return probe(model, last_logits)

    kernels = _select_kernels(model, model_config)
    can_batch, kernels = choose_path(
        "engine", probe_with, kernels, device, model_config.allow_fallback
    )
    if not can_batch:
        return FallbackRunner(model, config.max_requests, records_routes)
    runner = PagedRunner(
        model,
        max_rows=config.max_requests,
        max_length=max_length,
        memory_fraction=config.resolved_memory_fraction,
        records_routes=records_routes,
        attend=kernels.decode_attention(),
        forwards=partial(forwards, kernels),
    )
    # A graph cannot branch on data: on which experts run, or on the reference attention's buckets.
    is_static = "paged_attention" in kernels.names and not expert_blocks(model)
    wants_graphs = config.cuda_graphs and device.type == "cuda"
    runner.uses_graphs = wants_graphs and is_static
    if wants_graphs and not is_static:
        log.info("no CUDA graphs: they need a dense model and the paged attention kernel")
    return runner

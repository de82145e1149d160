"""The runtime of one device, where the trainer and the engine take turns on one thread."""

import asyncio
from contextlib import AbstractAsyncContextManager, nullcontext
from pathlib import Path
from typing import Self

import torch
from torch import nn
from transformers import PreTrainedModel

from xdapo.engine.embedded.backend import EmbeddedBackend
from xdapo.engine.serving import ServingEngine
from xdapo.engine.step_costs import fitted_costs
from xdapo.model.weights import is_head_tied
from xdapo.resources.spec import RuntimeSpec
from xdapo.trainer.local import LocalTrainer
from xdapo.types import Metrics
from xdapo.utils.tasks import run_to_completion
from xdapo.utils.threads import WorkThread

_DRAIN_S = 5.0  # how long `close` waits for a computation that is still running


def _unloaded_twin(spec: RuntimeSpec, model: PreTrainedModel) -> PreTrainedModel:
    twin = spec.model.without_weights(spec.hardware.device, spec.hardware.dtype)
    if not is_head_tied(model):  # loading may untie it, whatever the config says
        head = twin.get_output_embeddings()
        head.weight = nn.Parameter(torch.empty_like(head.weight))
    return twin


class LocalRuntime:
    """Implements `Runtime` in this process. An unquantized engine uses the trainer's own model."""

    def __init__(self, spec: RuntimeSpec, thread: WorkThread, logs: Path) -> None:
        experiment, device, dtype = spec.experiment, spec.hardware.device, spec.hardware.dtype
        config = experiment.engine
        assert config.kind == "embedded"
        self._thread = thread
        self._shares_weights = not config.quantization
        home = torch.device("cpu") if experiment.trainer.offload else device
        model = spec.model.load_for_training(home, dtype, experiment.model.lora, experiment.seed)
        self.trainer = LocalTrainer(spec, model, thread, logs)
        self._backend = EmbeddedBackend(
            model if self._shares_weights else _unloaded_twin(spec, model),
            config,
            spec.max_length,
            spec.model.decode,
            records_routes=experiment.trainer.routing_replay,
            model_config=experiment.model,
            has_weights=self._shares_weights,
        )
        if not self._shares_weights:
            self._copy_weights()
        self.engine = ServingEngine(self._backend.scheduler, thread, config.stall_s)

    @classmethod
    async def create(cls, spec: RuntimeSpec, logs: Path) -> Self:
        """Loads the model on the thread that will compute with it.

        A second thread that computes would get OpenMP threads of its own, and with more threads
        than cores, OpenMP puts them to sleep between any two operations.
        """
        thread = WorkThread("xdapo-compute")
        try:
            # Python can abort if it exits while a thread is inside torch.
            return await run_to_completion(thread.run(cls, spec, thread, logs))
        except BaseException:
            thread.close()
            raise

    async def start(self) -> None:
        """Does nothing, since `create` has loaded the weights."""

    def training(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    async def sync_weights(self, version: int) -> Metrics:
        """Starts a new version. Only a quantized engine has a model of its own to copy into."""
        await self.engine.begin_version(version)
        if not self._shares_weights:
            await self._thread.run(self._copy_weights)
        return fitted_costs([self.engine.cost_recorder])

    def _copy_weights(self) -> None:
        self._backend.load(lambda *_: self.trainer.worker.weights())

    async def wait_for_failure(self) -> BaseException:
        never: asyncio.Future[BaseException] = asyncio.Future()
        return await never

    async def stop_engines(self) -> None:
        await self.engine.close()

    async def close(self) -> None:
        await asyncio.wait([self._thread.run(lambda: None)], timeout=_DRAIN_S)
        self._thread.close()

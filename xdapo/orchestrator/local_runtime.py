"""One device: trainer and engine take turns on one thread, and share unquantized weights."""

import asyncio
from contextlib import AbstractAsyncContextManager, nullcontext
from pathlib import Path

import torch

from xdapo.engine.embedded.backend import EmbeddedBackend
from xdapo.engine.meter import fitted_costs
from xdapo.engine.serving import ServingEngine
from xdapo.orchestrator.setup import Plan
from xdapo.trainer.local import LocalTrainer
from xdapo.types import Metrics
from xdapo.utils.threads import WorkThread


class LocalRuntime:
    def __init__(self, plan: Plan, logs: Path) -> None:
        self._thread = WorkThread("xdapo-compute")
        # Not here: a second thread that computes gets an OpenMP team of its own, and with more
        # threads than cores, OpenMP puts a team to sleep between any two operations.
        self._thread.submit(self._load_model, plan, logs).result()
        stall_s = plan.experiment.engine.stall_s
        self.engine = ServingEngine(self._copy.batcher, self._thread, stall_s)

    def _load_model(self, plan: Plan, logs: Path) -> None:
        experiment, config = plan.experiment, plan.experiment.engine
        assert config.kind == "embedded"
        place = torch.device("cpu") if experiment.trainer.offload else plan.device
        model = plan.model.to_train(place, plan.dtype, experiment.model.lora, experiment.seed)
        self.trainer = LocalTrainer(plan, model, self._thread, logs)
        if config.quantization:
            model = plan.model.load_weights(plan.device, plan.dtype)
        self._copy = EmbeddedBackend(
            model,
            config,
            plan.max_length,
            plan.model.decode,
            experiment.trainer.routing_replay,
            experiment.model,
        )
        self._shares_weights = not config.quantization

    async def start(self) -> None:
        pass

    def trainer_turn(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    async def load(self, version: int) -> Metrics:
        await self.engine.begin_version(version)
        if not self._shares_weights:
            await self._thread.run(self._copy.load, lambda *_: self.trainer.worker.weights())
        return fitted_costs([self.engine.meter])

    async def failure(self) -> BaseException:
        never: asyncio.Future[BaseException] = asyncio.Future()
        return await never

    async def stop_engines(self) -> None:
        await self.engine.close()

    def close(self) -> None:
        self._thread.close()

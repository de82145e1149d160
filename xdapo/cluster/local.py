"""One device: trainer and engine take turns on one thread, and share unquantized weights."""

import asyncio
import threading
from contextlib import AbstractAsyncContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch

from xdapo.engine.copies import EmbeddedCopy
from xdapo.engine.meter import fitted_costs
from xdapo.engine.serving import ServingEngine
from xdapo.plan import Plan
from xdapo.report.metrics import Metrics
from xdapo.threads import WorkThread
from xdapo.train.dealer import Dealer
from xdapo.train.samples import Batch
from xdapo.train.stats import step_metrics
from xdapo.train.worker import TrainWorker


class LocalTrainer:
    def __init__(self, plan: Plan, model: Any, thread: WorkThread, logs: Path) -> None:
        experiment, self._thread = plan.experiment, thread
        self._lora = experiment.model.lora
        self._abandoned = threading.Event()
        self.worker = TrainWorker(
            model,
            experiment.trainer,
            experiment.loss,
            plan.dtype,
            None,
            self._abandoned.is_set,
            plan.device,
            settings=experiment.model,
            logs=logs,
        )
        self._dealer = Dealer(experiment, plan.model.width, self.worker.policy.packs_sequences)

    async def step(self, batch: Batch) -> Metrics:
        [hand] = await self._thread.run(self._dealer.deal, batch)
        return step_metrics([await self._thread.run(self.worker.step, hand, batch.lr)])

    async def has_learnt(self) -> bool:
        return await self._thread.run(lambda: self.worker.has_learnt)

    async def export(self, folder: Path) -> None:
        await self._thread.run(self.worker.export, folder, self._lora)

    async def save(self, folder: Path, version: int) -> dict[str, Any] | None:
        return await self._thread.run(self.worker.save, folder, version)

    async def restore(self, folder: Path, state: dict[str, Any]) -> None:
        await self._thread.run(self.worker.restore, folder, state)

    def abandon(self) -> None:
        self._abandoned.set()


class LocalDevices:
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
        self._copy = EmbeddedCopy(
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

"""The trainer of a run on one device: a train worker on a thread, off the event loop."""

import asyncio
import threading
from pathlib import Path
from typing import Any

import torch
from torch import nn

from xdapo.algo.terms import advantage_terms
from xdapo.model.description import describe_model
from xdapo.resources.spec import RuntimeSpec
from xdapo.trainer.checkpoint_io import Saved
from xdapo.trainer.rank_assignment import RankAssigner
from xdapo.trainer.stats import step_metrics
from xdapo.trainer.worker import TrainWorker
from xdapo.types import Batch, Metrics
from xdapo.utils.disk import file_damage
from xdapo.utils.threads import WorkThread, in_own_thread


class LocalTrainer:
    """Implements `Trainer` with one `TrainWorker` in this process."""

    def __init__(self, spec: RuntimeSpec, model: nn.Module, thread: WorkThread, logs: Path) -> None:
        experiment = spec.experiment
        self.description = describe_model(spec.model, experiment.sampler.stop, spec.hardware.dtype)
        self._thread = thread
        self._lora = experiment.model.lora
        self._export_dtype = getattr(torch, experiment.checkpoint.export_dtype)
        self._abandoned = threading.Event()
        self.worker = TrainWorker(
            model,
            experiment.trainer,
            experiment.loss,
            spec.hardware.dtype,
            is_abandoned=self._abandoned.is_set,
            device=spec.hardware.device,
            model_config=experiment.model,
            logs=logs,
            terms=advantage_terms(experiment) if spec.trains else [],
        )
        packs_sequences = self.worker.packs_sequences
        self._assigner = RankAssigner(experiment, spec.model.hidden_size, packs_sequences)

    async def step(self, batch: Batch) -> Metrics:
        [packs_by_update] = await self._thread.run(self._assigner.assign_to_ranks, batch)
        return step_metrics([await self._thread.run(self.worker.step, packs_by_update, batch.lr)])

    async def has_learnt(self) -> bool:
        return await self._thread.run(lambda: self.worker.has_learnt)

    async def export(self, folder: Path) -> None:
        await self._thread.run(self.worker.export, folder, self._lora, self._export_dtype)

    async def has_room_for_copy(self) -> bool:
        return await self._thread.run(self.worker.has_room_for_copy)

    async def begin_save(self, folder: Path, version: int, in_background: bool) -> bool:
        self._saving = await self._thread.run(self.worker.save, folder, version, in_background)
        return self._saving is not None

    async def finish_save(self) -> Saved:
        assert self._saving
        return await asyncio.wrap_future(self._saving)

    async def find_damage(self, folder: Path, checksums: dict[str, int]) -> str | None:
        return await in_own_thread(file_damage, folder, checksums)

    async def restore(
        self, folder: Path, state: dict[str, Any], weights_only: bool = False
    ) -> None:
        await self._thread.run(self.worker.restore, folder, state, weights_only)

    def abandon(self) -> None:
        self._abandoned.set()

"""The actor that runs one rank's train worker."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from xdapo.algo.terms import AdvantageTerm
from xdapo.cluster.base_actor import BaseActor
from xdapo.cluster.store import StoreAddress, open_store
from xdapo.cluster.weight_transfer.channel import Channel
from xdapo.cluster.weight_transfer.stream import Manifest, send_weights
from xdapo.config import Model, PolicyLoss, Trainer
from xdapo.errors import StallError
from xdapo.model.checksum import Checksums
from xdapo.model.source import find_model
from xdapo.model.weights import named_weights
from xdapo.trainer.checkpoint_io import Saved
from xdapo.trainer.fsdp import loading_device, sent_dtype
from xdapo.trainer.packing import Pack
from xdapo.trainer.parallel_dims import ParallelDims
from xdapo.trainer.rank_assignment import PacksByUpdate
from xdapo.trainer.stats import StepStats
from xdapo.trainer.worker import TrainWorker
from xdapo.types import Floats
from xdapo.utils.disk import file_damage

T = TypeVar("T")

ABANDONED = "step abandoned"  # a key of the store


@dataclass(frozen=True)
class RankSetup:
    """All that one rank needs to load the model and join the other ranks."""

    model: Model
    trainer: Trainer
    loss: PolicyLoss
    terms: list[AdvantageTerm]
    seed: int
    dtype: torch.dtype
    export_dtype: torch.dtype
    logs: Path
    store: StoreAddress
    world_size: int
    ranks_per_node: int
    rank: int
    device: torch.device


@dataclass(frozen=True)
class RankReport:
    """What a rank tells the launcher once it has loaded the model."""

    packs_sequences: bool
    tensors: dict[str, tuple[tuple[int, ...], torch.dtype]]  # as they are sent


class TrainerActor(BaseActor):
    """Runs one rank of the FSDP trainer. The launcher makes each call on all ranks at once."""

    _busy_since: float | None = None  # when the running call, or its latest pack, began

    async def start(self, setup: RankSetup) -> RankReport:
        self._setup = setup
        return await self._compute(self._start, setup)

    async def heartbeat(self) -> list[str]:
        """Returns new warnings, or raises on a stall: a lone rank has no peer to time out."""
        since = self._busy_since
        if since and time.monotonic() - since > (limit := self._setup.store.timeout_s):
            raise StallError(f"no progress for {limit:g} s (resources.collective_timeout_s)")
        return await super().heartbeat()

    def _note_progress_and_check_abandoned(self) -> bool:
        """Notes that the rank is making progress, and returns whether the step is abandoned."""
        self._busy_since = time.monotonic()
        return open_store(self._setup.store).check([ABANDONED])

    def _start(self, setup: RankSetup) -> RankReport:
        store, on_gpu = open_store(setup.store), setup.device.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(setup.device)
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=dist.PrefixStore("ranks", store),
            rank=setup.rank,
            world_size=setup.world_size,
            timeout=setup.store.timeout,
            device_id=setup.device if on_gpu else None,
        )
        sp_group = None
        if (size := setup.trainer.sequence_parallel) > 1:
            sp_group, _ = dist.new_subgroups(size, timeout=setup.store.timeout)
        dims = ParallelDims(
            setup.device, setup.rank, setup.world_size, sp_group, setup.ranks_per_node
        )
        source = find_model(setup.model)
        stored = source.stored_weights()
        model = source.load_for_training(
            loading_device(stored, dims), setup.dtype, setup.model.lora, setup.seed
        )
        self.worker = TrainWorker(
            model,
            setup.trainer,
            setup.loss,
            setup.dtype,
            dims,
            is_abandoned=self._note_progress_and_check_abandoned,
            model_config=setup.model,
            logs=setup.logs,
            terms=setup.terms,
            stored=stored,
        )
        weights = named_weights(model).items()
        tensors = {name: (tuple(w.shape), sent_dtype(w, setup.dtype)) for name, w in weights}
        return RankReport(self.worker.packs_sequences, tensors)

    async def step(self, packs_by_update: PacksByUpdate, lr: float) -> StepStats:
        return await self._compute(self.worker.step, packs_by_update, lr)

    async def has_room_for_copy(self) -> bool:
        return await self._compute(self.worker.has_room_for_copy)

    async def begin_save(self, folder: Path, version: int, in_background: bool) -> bool:
        self._saving = await self._compute(self.worker.save, folder, version, in_background)
        return self._saving is not None

    async def finish_save(self) -> Saved:
        assert self._saving
        return await asyncio.wrap_future(self._saving)

    async def find_damage(self, folder: Path, checksums: dict[str, int]) -> str | None:
        return await self._compute(file_damage, folder, checksums)

    async def restore(self, folder: Path, state: dict[str, Any], weights_only: bool) -> None:
        await self._compute(self.worker.restore, folder, state, weights_only)

    async def logprobs(self, pack: Pack) -> Floats:
        return await self._compute(self.worker.logprobs, pack)

    async def send_weights(
        self, manifest: Manifest, channels: list[Channel]
    ) -> tuple[Checksums, dict[str, str]]:
        """Gathers the weights with the other ranks, and streams them over these channels."""
        weights, setup = self.worker.weights(), self._setup
        return await self._compute(
            send_weights, weights, manifest, channels, setup.device, setup.rank == 0
        )

    async def has_learnt(self) -> bool:
        return await self._compute(lambda: self.worker.has_learnt)

    async def export(self, folder: Path) -> None:
        setup = self._setup
        await self._compute(self.worker.export, folder, setup.model.lora, setup.export_dtype)

    async def _compute(self, function: Callable[..., T], *arguments: Any) -> T:
        """Runs a call on the compute thread, and then frees the GPU's cached memory."""

        def call() -> T:
            self._busy_since = time.monotonic()
            try:
                result = function(*arguments)
            finally:
                self._busy_since = None
            if self._setup.device.type == "cuda":  # an engine on this GPU needs the memory next
                torch.cuda.ipc_collect()
                torch.cuda.empty_cache()
            return result

        return await self.thread.run(call)

"""The ranks, as the launcher sees them: one trainer."""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence
from pathlib import Path
from typing import Any

import ray
import torch.distributed as dist

from xdapo.cluster.actor_handle import ActorError, ActorHandle
from xdapo.cluster.trainer_actor import ABANDONED, RankReport, RankSetup
from xdapo.cluster.weight_transfer.channel import Channel
from xdapo.cluster.weight_transfer.stream import Manifest
from xdapo.config import Experiment
from xdapo.errors import InputError, TrainerLostError
from xdapo.model.checksum import Checksums
from xdapo.model.description import ModelDescription
from xdapo.trainer.checkpoint_io import Saved, writer_of
from xdapo.trainer.packing import Pack
from xdapo.trainer.rank_assignment import RankAssigner
from xdapo.trainer.stats import step_metrics
from xdapo.types import Batch, Floats, Metrics
from xdapo.utils.tasks import cancel_all

_DEATH_NEWS_S = 2.0  # how much later than a peer's broken connection a death may be reported


class RemoteTrainer:
    """Implements `Trainer` by making each call on all the ranks' actors."""

    def __init__(self, experiment: Experiment, width: int, description: ModelDescription) -> None:
        """`width` is the model's hidden size, by which work is balanced between the ranks."""
        self.description = description
        self.ranks: list[ActorHandle] = []
        self.lost: asyncio.Future[BaseException] = asyncio.Future()  # set when any rank fails
        self._experiment = experiment
        self._width = width
        self._sp_size = experiment.trainer.sequence_parallel
        self._in_order = asyncio.Lock()  # or two ranks could start two calls in different orders
        self._health_monitors: list[asyncio.Task[None]] = []

    async def start(
        self, ranks: list[ActorHandle], setups: list[RankSetup], store: dist.Store
    ) -> None:
        """Has each rank load and shard the model, and learns what tensors they will send."""
        self.ranks, self._store = ranks, store
        seen: set[str] = set()
        self._health_monitors = [asyncio.create_task(self._monitor_health(r, seen)) for r in ranks]
        report: RankReport = (await self._on_each("start", [(setup,) for setup in setups]))[0]
        if self._sp_size > 1 and not report.packs_sequences:
            raise InputError(
                "trainer.sequence_parallel needs the packed forward pass, which this model "
                f"{'or its teacher ' if self._experiment.teacher else ''}cannot use"
            )
        dp_size = len(ranks) // self._sp_size
        self._assigner = RankAssigner(
            self._experiment, self._width, report.packs_sequences, dp_size
        )
        bucket_bytes = max(1, round(self._experiment.resources.bucket_mb * 1e6))
        self.manifest = Manifest(report.tensors, bucket_bytes)

    async def step(self, batch: Batch) -> Metrics:
        by_dp_rank = await asyncio.to_thread(self._assigner.assign_to_ranks, batch)
        # The ranks of a sequence-parallel group get the same microbatches, which are stored once.
        stored = [ray.put(packs_by_update) for packs_by_update in by_dp_rank]
        arguments = [(ref, batch.lr) for ref in stored for _ in range(self._sp_size)]
        stats = await self._on_each("step", arguments)
        return step_metrics(stats[:: self._sp_size])

    async def logprobs(self, pack: Pack) -> Floats:
        """Returns the log-probs of a pack's response tokens under the current weights."""
        values: Floats = (await self._on_all("logprobs", pack))[0]
        return values

    async def send_weights(self, channels: list[list[Channel]]) -> tuple[Checksums, dict[str, str]]:
        """Sends the weights over each rank's channels. Returns checksums, and channels' errors."""
        results = await self._on_each("send_weights", [(self.manifest, its) for its in channels])
        return results[0][0], {name: why for _, failed in results for name, why in failed.items()}

    async def has_learnt(self) -> bool:
        return all(await self._on_all("has_learnt"))

    async def export(self, folder: Path) -> None:
        await self._on_all("export", folder)

    async def has_room_for_copy(self) -> bool:
        return all(await self._on_all("has_room_for_copy"))

    async def begin_save(self, folder: Path, version: int, in_background: bool) -> bool:
        return all(await self._on_all("begin_save", folder, version, in_background))

    async def finish_save(self) -> Saved:
        timeout_s = self._experiment.resources.collective_timeout_s
        parts = await self._gather(
            rank.call("finish_save", timeout_s=timeout_s) for rank in self.ranks
        )
        return {**parts[0], "files": {k: v for part in parts for k, v in part["files"].items()}}

    async def find_damage(self, folder: Path, checksums: dict[str, int]) -> str | None:
        by_rank: list[dict[str, int]] = [{} for _ in self.ranks]
        for name, checksum in checksums.items():
            # With as many ranks as wrote them, each reads the files that it is about to load.
            by_rank[writer_of(name) % len(self.ranks)][name] = checksum
        found = await self._on_each("find_damage", [(folder, its) for its in by_rank])
        return next(filter(None, found), None)

    async def restore(
        self, folder: Path, state: dict[str, Any], weights_only: bool = False
    ) -> None:
        await self._on_all("restore", folder, state, weights_only)

    def abandon(self) -> None:
        if self.ranks:
            self._store.set(ABANDONED, "")

    async def close(self) -> None:
        await cancel_all(*self._health_monitors)

    async def _on_all(self, method: str, *arguments: Any) -> list[Any]:
        return await self._on_each(method, [arguments] * len(self.ranks))

    async def _on_each(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Calls a method on every rank, each with its own arguments, and returns the results."""
        async with self._in_order:
            pairs = zip(self.ranks, arguments, strict=True)
            return await self._gather(rank.call(method, *its) for rank, its in pairs)

    async def _gather(self, by_rank: Iterable[Awaitable[Any]]) -> list[Any]:
        """Waits for the ranks' calls, or for one to fail: the rest may hang in a collective."""
        calls = asyncio.gather(*by_rank)
        ends: list[asyncio.Future[Any]] = [calls, self.lost]
        try:
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if calls.done():
                return calls.result()
        except ActorError as error:
            if not error.is_death:
                await asyncio.wait([self.lost], timeout=_DEATH_NEWS_S)
            self._lose(error)
        finally:
            calls.cancel()
            calls.add_done_callback(lambda _: calls.exception())  # or asyncio would log it
        raise self.lost.result()

    async def _monitor_health(self, rank: ActorHandle, seen: set[str]) -> None:
        try:
            await rank.relay_warnings(seen, self._experiment.resources.collective_timeout_s)
        except ActorError as error:
            self._lose(error)

    def _lose(self, error: ActorError) -> None:
        if not self.lost.done():
            self.lost.set_result(TrainerLostError(str(error)))

"""The runtime of several devices, or of vLLM: trainer ranks and engines as Ray actors.

Each engine has a health monitor. It waits for its engine to fail, starts another, and then waits
for any running step to end: only between steps does the trainer hold a version of the weights that
it can send.
"""

import asyncio
import inspect
import logging
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import ray
import torch

from xdapo.algo.terms import advantage_terms
from xdapo.cluster.actor_handle import ActorHandle
from xdapo.cluster.engine_actor import EngineActor
from xdapo.cluster.remote_trainer import RemoteTrainer
from xdapo.cluster.replica import Replica
from xdapo.cluster.reservation import reserve
from xdapo.cluster.router import Router
from xdapo.cluster.store import serve_store
from xdapo.cluster.trainer_actor import RankSetup, TrainerActor
from xdapo.cluster.weight_sync import sync_weights
from xdapo.cluster.weight_transfer.channel import Channel
from xdapo.engine.backend import EngineSetup
from xdapo.engine.step_costs import fitted_costs
from xdapo.errors import InputError, RunError
from xdapo.model.description import describe_model
from xdapo.model.source import ModelSource, absolute_if_local
from xdapo.resources.spec import RuntimeSpec
from xdapo.types import Metrics
from xdapo.utils.tasks import cancel_all
from xdapo.utils.threads import in_own_thread

_MAX_FAILURES = 3  # of one engine, in a row: a whole step with none resets the count

log = logging.getLogger(__name__)


class RayRuntime:
    """Implements the orchestrator's `Runtime` on a Ray cluster that this process has joined."""

    def __init__(self, spec: RuntimeSpec, logs: Path) -> None:
        experiment = spec.experiment
        description = describe_model(spec.model, experiment.sampler.stop, spec.hardware.dtype)
        self.trainer = RemoteTrainer(experiment, spec.model.hidden_size, description)
        self.engine = Router(experiment.engine.max_requests)
        self._spec = spec
        self._experiment = experiment
        self._placement = spec.placement
        self._on_gpu = spec.hardware.device.type == "cuda"
        # Paths are made absolute, since actors have another working directory.
        self._logs = logs.absolute()
        self._shared_paths = [self._logs]  # every node must see them
        self._model_config = experiment.model.replace(**self._share(spec.model))
        self._rank_0_config = self._model_config
        sections = {
            name: getattr(experiment, name).replace(**self._share(model))
            for name, model in spec.frozen_models.items()
        }
        self._terms = advantage_terms(experiment.replace(**sections)) if spec.trains else []
        if (fork := experiment.checkpoint.start_from) and Path(fork).expanduser().exists():
            self._shared_paths.append(Path(fork).expanduser().absolute())
        self._trainer_lock = asyncio.Lock()  # held by a step, or by an engine's replacement
        self._version = 0
        self._engines_started = 0
        self._seen_warnings: set[str] = set()
        self._health_monitors: list[asyncio.Task[None]] = []
        self._engines_lost: asyncio.Future[BaseException] = asyncio.Future()

    def _share(self, model: ModelSource) -> dict[str, str | None]:
        """Returns the path and revision by which an actor finds a model. It notes shared folders.

        A node with a cache of its own fetches the launcher's commit of a hub model.
        """
        path = model.adapter or model.path
        if Path(path).is_dir():
            self._shared_paths.append(Path(path).absolute())
        return {"path": absolute_if_local(path), "revision": model.commit}

    def _untie_head(self) -> None:
        """Has the actors build the model as it is once loaded, with a head of its own."""
        overrides = self._model_config.config_overrides | {"tie_word_embeddings": False}
        self._model_config = self._model_config.replace(config_overrides=overrides)
        if self._spec.model.is_read_in_parts:  # otherwise loading it whole unties the head
            self._rank_0_config = self._model_config

    async def start(self) -> None:
        if await in_own_thread(self._spec.model.unties_head):
            self._untie_head()
        resources = self._experiment.resources
        self._logs.mkdir(parents=True, exist_ok=True)
        self._reservation = await reserve(
            self._placement, self._on_gpu, resources.wait_s, self._shared_paths
        )
        self._store, self._store_address = serve_store(
            ray.util.get_node_ip_address(), resources.collective_timeout_s
        )
        if self._placement.is_colocated and self._on_gpu:
            await self._start_ranks()  # first, since an engine sizes its cache by what is left
            await self._start_engines()
        else:
            starts = [asyncio.create_task(s) for s in (self._start_ranks(), self._start_engines())]
            try:
                await asyncio.gather(*starts)
            finally:
                await cancel_all(*starts)
        await self.sync_weights(0)
        for replica in self.engine.replicas.values():  # an engine checks the model on its weights
            if replica.failure.done() and isinstance(cause := replica.failure.result(), InputError):
                raise cause
        indices = range(len(self._placement.engines))
        self._health_monitors = [asyncio.create_task(self._monitor_health(i)) for i in indices]

    def _start_actor(
        self, kind: type, name: str, device: int, visible: Sequence[int]
    ) -> ActorHandle:
        log_file = self._logs / f"{name.replace(' ', '-')}.log"
        return ActorHandle(name, self._reservation.start(kind, device, visible, log_file), log_file)

    async def _start_ranks(self) -> None:
        experiment, per_node = self._experiment, self._placement.per_node
        if callable(experiment.loss.type):
            _pickle_by_value(experiment.loss.type)
        actors, setups = [], []
        for rank in range(self._placement.trainers):
            device = torch.device("cuda", rank % per_node) if self._on_gpu else torch.device("cpu")
            actors.append(self._start_actor(TrainerActor, f"rank {rank}", rank, range(per_node)))
            setups.append(
                RankSetup(
                    model=self._model_config if rank else self._rank_0_config,
                    trainer=experiment.trainer,
                    loss=experiment.loss,
                    terms=self._terms,
                    seed=experiment.seed,
                    dtype=self._spec.hardware.dtype,
                    export_dtype=getattr(torch, experiment.checkpoint.export_dtype),
                    logs=self._logs,
                    store=self._store_address,
                    world_size=self._placement.trainers,
                    ranks_per_node=min(per_node, self._placement.trainers),
                    rank=rank,
                    device=device,
                )
            )
        await self.trainer.start(actors, setups, self._store)

    async def _start_engines(self) -> None:
        """Starts all engines. One that cannot start at all is not tried again."""
        indices = range(len(self._placement.engines))
        for replica in await asyncio.gather(*map(self._start_engine, indices)):
            if replica.failure.done():
                raise replica.failure.result()

    async def _start_engine(self, index: int) -> Replica:
        experiment, config = self._experiment, self._experiment.engine
        devices, is_colocated = self._placement.engines[index], self._placement.is_colocated
        self._engines_started += 1
        channels = {
            device: Channel(
                name=f"channel {self._engines_started}.{device}",
                is_shared=is_colocated,
                store=self._store_address,
                stall_s=config.stall_s,
            )
            for device in devices
        }
        actor = self._start_actor(EngineActor, f"engine {index}", devices[0], devices)
        replica = Replica(actor, channels, config.stall_s, self.engine.dispatch)

        def abandon_channels(_: object) -> None:
            for channel in channels.values():
                channel.abandon(self._store)

        replica.failure.add_done_callback(abandon_channels)
        setup = EngineSetup(
            model=self._model_config,
            config=config,
            dtype=self._spec.hardware.dtype,
            on_gpu=self._on_gpu,
            is_colocated=is_colocated,
            max_length=self._spec.max_length,
            has_temperature=experiment.has_temperature,
            records_routes=experiment.trainer.routing_replay,
        )
        await replica.start(setup, experiment.resources.collective_timeout_s, self._seen_warnings)
        self.engine.replicas[index] = replica
        return replica

    async def _monitor_health(self, index: int) -> None:
        """Replaces an engine each time that it fails, and ends the run if it keeps failing."""
        causes: list[BaseException] = []
        try:
            while True:
                since = self._version
                cause = await asyncio.shield(self.engine.replicas[index].failure)
                if self._version > since + 1:  # it has worked for a whole step
                    causes.clear()
                causes.append(cause)
                if len(causes) == _MAX_FAILURES:
                    raise RunError(f"an engine failed {len(causes)} times; first: {causes[0]}")
                if not self._reservation.has_node_of(self._placement.engines[index][0]):
                    raise RunError(f"an engine's node has left the cluster: {cause}")
                log.warning("%s. Another takes its place", cause)
                await self._replace_engine(index)
        except Exception as error:
            if not self._engines_lost.done():
                self._engines_lost.set_result(error)

    async def _replace_engine(self, index: int) -> None:
        async with AsyncExitStack() as stack:
            if self._placement.is_colocated:  # it needs memory that a training step takes
                await stack.enter_async_context(self._trainer_lock)
            replica = await self._start_engine(index)
            if not self._placement.is_colocated:
                await stack.enter_async_context(self._trainer_lock)
            if not replica.is_serving:  # unless the step's own sync reached it first
                await self._sync([replica])

    @asynccontextmanager
    async def training(self) -> AsyncIterator[None]:
        async with self._trainer_lock:
            if self._placement.is_colocated:
                await asyncio.gather(*(r.sleep() for r in self.engine.replicas.values()))
            yield

    async def sync_weights(self, version: int) -> Metrics:
        self._version = version
        gap = await self._sync(list(self.engine.replicas.values()))
        restarts = self._engines_started - len(self._placement.engines)
        serving = (replica for replica in self.engine.replicas.values() if replica.is_serving)
        cost_recorders = await asyncio.gather(*(replica.cost_recorder() for replica in serving))
        costs = fitted_costs([cost_recorder for cost_recorder in cost_recorders if cost_recorder])
        return {"mismatch/load_abs_mean": gap, "engine/restarts": restarts, **costs}

    async def _sync(self, replicas: list[Replica]) -> float | None:
        alive = [replica for replica in replicas if not replica.failure.done()]
        gap = await sync_weights(self._spec, self.trainer, alive, self._version) if alive else None
        self.engine.dispatch()
        return gap

    async def wait_for_failure(self) -> BaseException:
        ends: list[asyncio.Future[BaseException]] = [self.trainer.lost, self._engines_lost]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        return next(end for end in ends if end.done()).result()

    async def stop_engines(self) -> None:
        await cancel_all(*self._health_monitors)
        await self.engine.close()

    async def close(self) -> None:
        """Stops watching the ranks. Ray ends the actors when the launcher leaves the cluster."""
        await self.trainer.close()


def _pickle_by_value(function: Callable[..., object]) -> None:
    """Has Ray send a user's function whole. Actors cannot import its module, or those beside it."""
    home = inspect.getmodule(getattr(function, "func", function))
    if not (file := getattr(home, "__file__", None)):
        return
    folder = Path(file).resolve().parent
    for module in list(sys.modules.values()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if file and Path(file).resolve().parent == folder:
            ray.cloudpickle.register_pickle_by_value(module)

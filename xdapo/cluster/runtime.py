"""Several devices, or vLLM: ranks and engines as Ray actors, and a keeper for each engine.

A keeper waits for its engine to fail, starts another, and then waits for the trainer's turn to end:
only between steps does the trainer hold a version of the weights that it can hand over.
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

from xdapo.cluster.actor_handle import ActorHandle
from xdapo.cluster.engine_actor import EngineActor
from xdapo.cluster.remote_trainer import RemoteTrainer
from xdapo.cluster.replica import Replica
from xdapo.cluster.reservation import reserve
from xdapo.cluster.router import Router
from xdapo.cluster.store import serve_store
from xdapo.cluster.trainer_actor import RankSetup, TrainerActor
from xdapo.cluster.weight_sync.channel import Channel
from xdapo.cluster.weight_sync.sync import load_weights
from xdapo.engine.backend import EngineSetup
from xdapo.engine.meter import fitted_costs
from xdapo.errors import RunError
from xdapo.orchestrator.setup import Plan
from xdapo.types import Metrics

_MAX_FAILURES = 3  # of one engine, with no step between them that it saw through

log = logging.getLogger(__name__)


class RayRuntime:
    def __init__(self, plan: Plan, logs: Path) -> None:
        experiment = plan.experiment
        self.trainer = RemoteTrainer(plan)
        self.engine = Router(experiment.engine.max_requests)
        self._plan = plan
        self._logs = logs.absolute()
        self._on_gpu = plan.device.type == "cuda"
        # Actors have another working directory.
        folder = Path(plan.model.adapter or plan.model.path)
        self._paths = [self._logs, folder.absolute()] if folder.is_dir() else [self._logs]
        if (fork := experiment.checkpoint.start_from) and Path(fork).expanduser().exists():
            self._paths.append(Path(fork).expanduser().absolute())
        path = str(folder.absolute()) if folder.is_dir() else plan.model.path
        self._model = experiment.model.replace(path=path)
        self._turn = asyncio.Lock()
        self._version = 0
        self._started = 0  # engines, ever
        self._notices: set[str] = set()
        self._keepers: list[asyncio.Task[None]] = []
        self._broken: asyncio.Future[BaseException] = asyncio.Future()

    async def start(self) -> None:
        placement, resources = self._plan.placement, self._plan.experiment.resources
        self._logs.mkdir(parents=True, exist_ok=True)
        self._reserved = await reserve(placement, self._on_gpu, resources.wait_s, self._paths)
        self._store, self._address = serve_store(
            ray.util.get_node_ip_address(), resources.collective_timeout_s
        )
        if placement.is_colocated and self._on_gpu:  # an engine sizes its cache by what is left
            await self._start_ranks()
            replicas = await self._start_engines()
        else:
            _, replicas = await asyncio.gather(self._start_ranks(), self._start_engines())
        await self.load(0)
        self._keepers = [asyncio.create_task(self._keep(index)) for index in range(len(replicas))]

    def _actor(self, kind: type, name: str, device: int, visible: Sequence[int]) -> ActorHandle:
        log_file = self._logs / f"{name.replace(' ', '-')}.log"
        return ActorHandle(name, self._reserved.start(kind, device, visible, log_file), log_file)

    async def _start_ranks(self) -> None:
        plan, per_node = self._plan, self._plan.placement.per_node
        experiment, count = plan.experiment, plan.placement.trainers
        if callable(experiment.loss.type):
            _send_by_value(experiment.loss.type)
        ranks = [
            self._actor(TrainerActor, f"rank {rank}", rank, range(per_node))
            for rank in range(count)
        ]
        shared = self._model, experiment.trainer, experiment.loss, experiment.seed, plan.dtype
        gpus = [torch.device("cuda", rank % per_node) for rank in range(count)]
        setups = [
            RankSetup(
                *shared,
                self._logs,
                self._address,
                count,
                rank,
                gpu if self._on_gpu else plan.device,
            )
            for rank, gpu in enumerate(gpus)
        ]
        await self.trainer.start(ranks, setups, self._store)

    async def _start_engines(self) -> list[Replica]:
        """One that cannot start at all is not tried again."""
        indices = range(len(self._plan.placement.engines))
        replicas = await asyncio.gather(*map(self._start_engine, indices))
        for replica in replicas:
            if replica.failure.done():
                raise replica.failure.result()
        return replicas

    async def _start_engine(self, index: int) -> Replica:
        plan, config = self._plan, self._plan.experiment.engine
        devices, is_colocated = plan.placement.engines[index], plan.placement.is_colocated
        self._started += 1
        channels = {
            device: Channel(
                f"link {self._started}.{device}", is_colocated, self._address, config.stall_s
            )
            for device in devices
        }
        actor = self._actor(EngineActor, f"engine {index}", devices[0], devices)
        replica = Replica(actor, channels, config.stall_s, self.engine.dispatch)

        def abandon_channels(_: object) -> None:
            for channel in channels.values():
                channel.abandon(self._store)

        replica.failure.add_done_callback(abandon_channels)
        setup = EngineSetup(
            self._model,
            config,
            plan.dtype,
            self._on_gpu,
            is_colocated,
            plan.max_length,
            plan.experiment.has_temperature,
            plan.experiment.trainer.routing_replay,
        )
        await replica.start(setup, plan.experiment.resources.collective_timeout_s, self._notices)
        self.engine.replicas[index] = replica
        return replica

    async def _keep(self, index: int) -> None:
        causes: list[BaseException] = []
        try:
            while True:
                since = self._version
                cause = await asyncio.shield(self.engine.replicas[index].failure)
                causes = [cause] if self._version > since + 1 else [*causes, cause]
                if len(causes) == _MAX_FAILURES:
                    raise RunError(f"an engine failed {len(causes)} times; first: {causes[0]}")
                if not self._reserved.has_node_of(self._plan.placement.engines[index][0]):
                    raise RunError(f"an engine's node has left the cluster: {cause}")
                log.warning("%s. Another takes its place", cause)
                await self._replace(index)
        except Exception as error:
            if not self._broken.done():
                self._broken.set_result(error)

    async def _replace(self, index: int) -> None:
        async with AsyncExitStack() as stack:
            if self._plan.placement.is_colocated:  # it needs memory that a training step takes
                await stack.enter_async_context(self._turn)
            replica = await self._start_engine(index)
            if not self._plan.placement.is_colocated:
                await stack.enter_async_context(self._turn)
            if not replica.is_serving:  # unless the step's own load reached it first
                await self._load([replica])

    @asynccontextmanager
    async def trainer_turn(self) -> AsyncIterator[None]:
        async with self._turn:
            if self._plan.placement.is_colocated:
                await asyncio.gather(*(r.sleep() for r in self.engine.replicas.values()))
            yield

    async def load(self, version: int) -> Metrics:
        self._version = version
        gap = await self._load(list(self.engine.replicas.values()))
        restarts = self._started - len(self._plan.placement.engines)
        serving = (replica for replica in self.engine.replicas.values() if replica.is_serving)
        meters = await asyncio.gather(*(replica.meter() for replica in serving))
        costs = fitted_costs([meter for meter in meters if meter])
        return {"mismatch/load_abs_mean": gap, "engine/restarts": restarts, **costs}

    async def _load(self, replicas: list[Replica]) -> float | None:
        alive = [replica for replica in replicas if not replica.failure.done()]
        gap = await load_weights(self._plan, self.trainer, alive, self._version) if alive else None
        self.engine.dispatch()
        return gap

    async def failure(self) -> BaseException:
        ends: list[asyncio.Future[BaseException]] = [self.trainer.lost, self._broken]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        return next(end for end in ends if end.done()).result()

    async def stop_engines(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        await self.engine.close()

    def close(self) -> None:
        """Ray ends the actors, and frees the devices, when the launcher leaves it."""


def _send_by_value(function: Callable[..., object]) -> None:
    """Actors cannot import the config, or the modules that lie beside it."""
    own = inspect.getmodule(getattr(function, "func", function))
    if not (file := getattr(own, "__file__", None)):
        return
    folder = Path(file).resolve().parent
    for module in list(sys.modules.values()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if file and Path(file).resolve().parent == folder:
            ray.cloudpickle.register_pickle_by_value(module)

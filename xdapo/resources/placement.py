"""Which devices train and which generate. Devices are numbered node by node."""

import math
from dataclasses import dataclass

from xdapo.config import VLLM, Disaggregated, Experiment
from xdapo.errors import InputError

GPUS_A_NODE = 8  # what workers_per_node=all means for a cluster that is only described


@dataclass(frozen=True)
class Placement:
    """Says which of a run's devices train, and which belong to each engine."""

    nodes: int
    per_node: int  # devices
    trainers: int  # the trainer's ranks: rank r has device r
    engines: list[range]  # each engine's devices, all on one node
    on_ray: bool  # False if the whole run is in the launcher's process

    @property
    def is_colocated(self) -> bool:
        """Returns whether the trainer and the engines take turns on the same devices."""
        return self.engines[0].start == 0

    def sender_to(self, device: int) -> int:
        """Returns the rank that sends weights to an engine's device: the one on it, if any."""
        return device % self.trainers

    def __str__(self) -> str:
        return (
            f"{self.nodes} x {self.per_node} devices: {self.trainers} train, and "
            f"{len(self.engines)} x {len(self.engines[0])} generate"
            f"{' in turn with them' if self.is_colocated else ''}"
        )


def place(experiment: Experiment, gpus: int) -> Placement:
    """Divides the config's devices between the trainer and the engines.

    `gpus` is how many this machine has, or 0 for a run on the CPU.
    """
    resources, schedule, engine = experiment.resources, experiment.schedule, experiment.engine
    per_node = resources.workers_per_node
    if per_node == "all":
        per_node = gpus or 1
    devices = resources.nodes * per_node
    sequence_parallel = experiment.trainer.sequence_parallel
    engine_size = _engine_devices(experiment)
    if per_node % engine_size:
        raise InputError(
            f"engine.tensor_parallel ({engine_size}) must divide "
            f"resources.workers_per_node ({per_node})"
        )
    trainers, first_engine = devices, 0
    if isinstance(schedule, Disaggregated):
        trainers = first_engine = schedule.trainers or _default_trainer_count(experiment, devices)
        if not 0 < trainers < devices:
            raise InputError(
                f"the disaggregated schedule needs {trainers or sequence_parallel} devices to "
                f"train and at least {engine_size} more to generate, but resources has {devices}"
            )
        if trainers % engine_size:
            raise InputError(
                f"engine.tensor_parallel ({engine_size}) must divide schedule.trainers ({trainers})"
            )
    if trainers % sequence_parallel:
        raise InputError(
            f"trainer.sequence_parallel ({sequence_parallel}) must divide the {trainers} devices "
            "that train"
        )
    starts = range(first_engine, devices, engine_size)
    engines = [range(start, start + engine_size) for start in starts]
    on_ray = devices > 1 or isinstance(engine, VLLM)
    return Placement(resources.nodes, per_node, trainers, engines, on_ray)


def trainer_counts(experiment: Experiment, devices: int) -> list[int]:
    """Returns the counts of trainers that leave whole engines and sequence-parallel groups."""
    unit = math.lcm(experiment.trainer.sequence_parallel, _engine_devices(experiment))
    return list(range(unit, devices, unit))


def _default_trainer_count(experiment: Experiment, devices: int) -> int:
    """Returns the possible count of trainers that is nearest to a third, or 0 if there is none."""
    counts = trainer_counts(experiment, devices)
    return min(counts, key=lambda count: abs(count - devices / 3), default=0)


def _engine_devices(experiment: Experiment) -> int:
    engine = experiment.engine
    return engine.resolved_tensor_parallel if isinstance(engine, VLLM) else 1

"""Which devices train and which generate. Devices are numbered node by node."""

import math
from dataclasses import dataclass

from xdapo.config import VLLM, Disaggregated, Experiment
from xdapo.errors import InputError

GPUS_A_NODE = 8  # what workers_per_node=all means for a cluster that is only described


@dataclass(frozen=True)
class Placement:
    nodes: int
    per_node: int
    trainers: int  # rank r has device r
    engines: list[range]  # each engine's devices, all on one node
    on_ray: bool

    @property
    def is_colocated(self) -> bool:
        return self.engines[0].start == 0

    def sender_to(self, device: int) -> int:
        """The rank that sends weights to an engine's device: its own rank, if it has one."""
        return device % self.trainers

    def __str__(self) -> str:
        return (
            f"{self.nodes} x {self.per_node} devices: {self.trainers} train, and "
            f"{len(self.engines)} x {len(self.engines[0])} generate"
            f"{' in turn with them' if self.is_colocated else ''}"
        )


def place(experiment: Experiment, gpus: int) -> Placement:
    """`gpus` is how many this machine has, or 0 for a run on the CPU."""
    resources, schedule, engine = experiment.resources, experiment.schedule, experiment.engine
    per_node = (gpus or 1) if resources.workers_per_node == "all" else resources.workers_per_node
    devices = resources.nodes * per_node
    team = experiment.trainer.sequence_parallel
    size = _engine_devices(experiment)
    if per_node % size:
        raise InputError(
            f"engine.tensor_parallel ({size}) must divide resources.workers_per_node ({per_node})"
        )
    trainers, first_engine = devices, 0
    if isinstance(schedule, Disaggregated):
        trainers = first_engine = schedule.trainers or _a_third(experiment, devices)
        if not 0 < trainers < devices:
            raise InputError(
                f"the disaggregated schedule needs {trainers or team} devices to train and at "
                f"least {size} more to generate, but resources has {devices}"
            )
        if trainers % size:
            raise InputError(
                f"engine.tensor_parallel ({size}) must divide schedule.trainers ({trainers})"
            )
    if trainers % team:
        raise InputError(
            f"trainer.sequence_parallel ({team}) must divide the {trainers} devices that train"
        )
    engines = [range(start, start + size) for start in range(first_engine, devices, size)]
    on_ray = devices > 1 or isinstance(engine, VLLM)
    return Placement(resources.nodes, per_node, trainers, engines, on_ray)


def trainer_counts(experiment: Experiment, devices: int) -> list[int]:
    """Returns the disaggregated splits that leave whole engines and sequence-parallel groups."""
    unit = math.lcm(experiment.trainer.sequence_parallel, _engine_devices(experiment))
    return list(range(unit, devices, unit))


def _a_third(experiment: Experiment, devices: int) -> int:
    """Returns the nearest possible count of trainers, or 0 if there is none."""
    counts = trainer_counts(experiment, devices)
    return min(counts, key=lambda count: abs(count - devices / 3), default=0)


def _engine_devices(experiment: Experiment) -> int:
    engine = experiment.engine
    return engine.resolved_tensor_parallel if isinstance(engine, VLLM) else 1

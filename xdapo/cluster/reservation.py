"""Reserves a run's devices with a placement group, and starts actors on them."""

import asyncio
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from xdapo.errors import InputError
from xdapo.resources.placement import Placement

_GRACE_S = 10.0  # what Ray may need to hand over devices that are free

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Node:
    """One node of a reservation, as a task that ran on it found it."""

    id: str
    address: str
    gpus: list[str]  # the reserved ones, as CUDA_VISIBLE_DEVICES names them
    cpus: int
    unseen: list[str]  # of the paths that it was asked about
    bundle: int


@dataclass(frozen=True)
class Reservation:
    """The devices that Ray has set aside for a run. The launcher's node comes first."""

    placement: Placement
    group: PlacementGroup
    nodes: list[Node]

    def has_node_of(self, device: int) -> bool:
        """Returns whether that device's node is still in the cluster."""
        wanted = self.nodes[device // self.placement.per_node].id
        return any(node["Alive"] and node["NodeID"] == wanted for node in ray.nodes())

    def start(self, kind: type, device: int, visible: Sequence[int], *arguments: Any) -> Any:
        """Starts an actor on that device's node, which sees the GPUs of the devices in `visible`.

        Actors claim no GPU of Ray, because a rank and an engine must get the very same one.
        """
        per_node = self.placement.per_node
        node = self.nodes[device // per_node]
        environment = {
            "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
            "CUDA_VISIBLE_DEVICES": ",".join(node.gpus[d % per_node] for d in visible if node.gpus),
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS")
            or str(max(1, node.cpus // per_node)),
            **{name: os.environ[name] for name in _FORWARDED if name in os.environ},
        }
        return (
            ray.remote(kind)
            .options(
                num_cpus=0,
                scheduling_strategy=_in_bundle(self.group, node.bundle),
                runtime_env={"env_vars": environment},
            )
            .remote(*arguments)
        )


_FORWARDED = ("HF_HUB_OFFLINE", "THP_MEM_ALLOC_ENABLE")


async def reserve(
    placement: Placement, on_gpu: bool, wait_s: float, paths: list[Path]
) -> Reservation:
    """Reserves one bundle of devices on each node, and checks that every node sees `paths`."""
    kind = "GPU" if on_gpu else "CPU"
    if not on_gpu and (gpus := ray.cluster_resources().get("GPU")):
        log.warning("the cluster's %d GPUs are unused; resources.device=cuda takes them", gpus)
    bundles = [{"CPU": 1.0, kind: float(placement.per_node)}] * placement.nodes
    group = ray.util.placement_group(bundles, strategy="STRICT_SPREAD")
    ready = asyncio.ensure_future(group.ready())
    try:
        if not (await asyncio.wait([ready], timeout=_GRACE_S))[0] and wait_s > _GRACE_S:
            log.warning("waiting up to %g s: %s", wait_s, _shortage(placement, kind))
            await asyncio.wait([ready], timeout=wait_s - _GRACE_S)
        if not ready.done():
            raise InputError(f"{_shortage(placement, kind)} (after resources.wait_s)")
    finally:
        ready.cancel()
    inspect = ray.remote(num_cpus=0, num_gpus=placement.per_node if on_gpu else 0)(_inspect_node)
    nodes = await asyncio.gather(
        *(
            inspect.options(scheduling_strategy=_in_bundle(group, index)).remote(paths, index)
            for index in range(placement.nodes)
        )
    )
    for node in nodes:
        if node.unseen:
            raise InputError(
                f"the node {node.address} cannot see {node.unseen[0]}: the model and the run "
                "folder must be on a file system that all nodes share"
            )
    # Rank 0 goes on the launcher's node, since losing either one ends the run.
    launcher = ray.get_runtime_context().get_node_id()
    return Reservation(placement, group, sorted(nodes, key=lambda node: node.id != launcher))


def _in_bundle(group: PlacementGroup, index: int) -> PlacementGroupSchedulingStrategy:
    return PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=index)


def _inspect_node(paths: list[Path], bundle: int) -> Node:
    here = ray.get_runtime_context().get_node_id()
    cpus = next(node["Resources"]["CPU"] for node in ray.nodes() if node["NodeID"] == here)
    return Node(
        here,
        ray.util.get_node_ip_address(),
        [str(gpu) for gpu in ray.get_gpu_ids()],
        int(cpus),
        [str(path) for path in paths if not path.exists()],
        bundle,
    )


def _shortage(placement: Placement, kind: str) -> str:
    counts = [int(node["Resources"].get(kind, 0)) for node in ray.nodes() if node["Alive"]]
    return (
        f"resources asks for {placement.nodes} nodes with {placement.per_node} {kind}s each, but "
        f"the cluster's nodes have {sorted(counts, reverse=True)}, of which "
        f"{int(ray.available_resources().get(kind, 0))} in all are free"
    )

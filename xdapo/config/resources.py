"""The config of the devices that a run uses."""

from typing import Annotated, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
)

from xdapo.config.base import Section


class Resources(Section):
    """The devices that a run uses. docs/cluster.md covers runs on several."""

    nodes: Annotated[PositiveInt, Field(le=4096)] = 1
    """The number of machines, up to 4,096."""

    workers_per_node: Annotated[PositiveInt, Field(le=10_000)] | Literal["all"] = 1
    """The workers on each machine, up to 10,000. A worker is a GPU, or at least one core. `"all"`
    is every GPU that the launcher sees, or one worker if it sees none."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`"cpu"`, `"cuda"`, or `"auto"`, which takes GPUs if the launcher sees one."""

    wait_s: NonNegativeFloat = 120.0
    """On Ray, the seconds to wait for a cluster's devices to join and be free. It never waits less
    than 10."""

    collective_timeout_s: PositiveFloat = 1800.0
    """On Ray, the most seconds that a rank may make no progress or wait for the others, and that an
    engine may take to start."""

    bucket_mb: PositiveFloat = 256.0
    """On Ray, weights travel to the engines in buckets of this many megabytes."""

    check_memory: bool = True
    """Refuses a new GPU run that is estimated not to fit (docs/memory.md). `False` starts it
    anyway."""

"""The config of checkpoints and exports."""

from typing import Literal

from pydantic import (
    PositiveInt,
)

from xdapo.config.base import Section, Text


class Checkpoint(Section):
    """When checkpoints and exports are written, and which are kept. docs/resume.md says more."""

    every: PositiveInt | None = 10
    """The steps between checkpoints, or `None` for no regular ones. There is also one at the end,
    at a stop and after a replay."""

    keep_last: PositiveInt = 2
    """How many of the newest checkpoints are kept. The journal is kept from the oldest of them."""

    keep_every: PositiveInt | None = None
    """Each multiple of this step gets a checkpoint that is kept for good."""

    keep_best: bool = True
    """The step of the best evaluation gets a checkpoint, which is kept until there is a better
    one. `hf/best` is written either way."""

    background: bool = True
    """Training goes on while a checkpoint is written, from a copy in host memory of 12 bytes a
    trained parameter. With `False`, or if that much is not free, it waits."""

    start_from: Text | None = None
    """The folder of another run's checkpoint, to fork from. A fork needs a `work_dir` of its
    own. `xdapo eval` scores that checkpoint."""

    export_every: PositiveInt | None = None
    """The steps between exports to `hf/step-N`. `None` leaves only `hf/best` and `hf/final`."""

    export_dtype: Literal["float32", "bfloat16"] = "float32"
    """The dtype of exported weights. `"bfloat16"` halves their size, but rounds away the smallest
    updates. Checkpoints and LoRA's adapters are fp32 either way."""

    export_on_stop: bool = True
    """Whether a run that a signal stops writes `hf/stopped` after its checkpoint. `launch/slurm.sh`
    turns it off, to requeue in time. A run that fails writes it either way."""

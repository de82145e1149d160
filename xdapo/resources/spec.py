"""What a runtime needs to build a trainer and engines. No data set or judger is part of it."""

from dataclasses import dataclass

from xdapo.config import Experiment
from xdapo.model.source import ModelSource
from xdapo.resources.hardware import Hardware
from xdapo.resources.placement import Placement


@dataclass(frozen=True)
class RuntimeSpec:
    """Says which model runs on which devices, and how long its sequences get."""

    experiment: Experiment  # on GPUs, with a value for each setting that was left to memory
    model: ModelSource
    hardware: Hardware
    placement: Placement
    max_length: int  # of a prompt and its response together, in tokens

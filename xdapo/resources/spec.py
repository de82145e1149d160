"""What a runtime needs to build a trainer and engines. No data set or judger is part of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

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
    trains: bool = True  # False for an evaluation, which loads no teacher
    frozen_models: Mapping[str, ModelSource] = field(default_factory=dict)  # by config section

    @property
    def models(self) -> list[ModelSource]:
        """The trained model, and then the frozen ones."""
        return [self.model, *self.frozen_models.values()]

"""The config of on-policy distillation."""

from typing import Annotated

from pydantic import PositiveFloat

from xdapo.config.base import Section, Text
from xdapo.config.model import Model
from xdapo.config.resuming import OnResume
from xdapo.config.trainer import Trainer


class Teacher(Section):
    """A frozen model that scores each sampled token, for on-policy distillation.

    `coef * (the teacher's log-prob - the old log-prob)` is added to the token's advantage
    (docs/distillation.md).
    """

    path: Text
    """A folder or a Hugging Face hub name. Its tokenizer must be the model's."""

    revision: Text | None = None
    """The branch, tag or commit of a teacher on the hub, as `model.revision` is of the model."""

    coef: PositiveFloat = 1.0
    """The weight of the teacher's term, beside the advantage that the rewards give."""

    offload: Annotated[bool | None, OnResume.FREE] = None
    """Keeps the teacher in host memory, and brings it to the GPU a layer at a time. `None` does so
    with `trainer.offload`, or if the run would not fit otherwise."""

    trust_remote_code: Annotated[bool, OnResume.FREE] = False
    """Lets transformers run code that comes with the teacher."""

    def is_offloaded(self, trainer: Trainer) -> bool:
        """Returns `offload`, which follows `trainer.offload` while it is not set."""
        return trainer.offload if self.offload is None else self.offload

    def as_model(self) -> Model:
        """Returns the settings with which the teacher is found and loaded."""
        return Model(
            path=self.path, revision=self.revision, trust_remote_code=self.trust_remote_code
        )

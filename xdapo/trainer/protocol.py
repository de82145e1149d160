"""What the rest of a run knows of a trainer, whether it is on one device or on many."""

from pathlib import Path
from typing import Any, Protocol

from xdapo.model.description import ModelDescription
from xdapo.types import Batch, Metrics


class Trainer(Protocol):
    """Updates and saves the model. Calls run one at a time, in the order in which they are made."""

    description: ModelDescription  # all but the weights, which an export and a checkpoint hold too

    async def step(self, batch: Batch) -> Metrics:
        """Makes the batch's optimizer updates, and returns their metrics."""

    async def has_learnt(self) -> bool:
        """Returns whether any update so far has had a gradient."""

    async def export(self, folder: Path) -> None:
        """Writes the model, or its adapter, in the Hugging Face format."""

    async def save(self, folder: Path, version: int) -> dict[str, Any] | None:
        """Writes the weights and the optimizer's state for a checkpoint of step `version`.

        It returns the `files` with their checksums and the `trainer`'s other state, or None if
        the weights are no longer that step's.
        """

    async def restore(
        self, folder: Path, state: dict[str, Any], weights_only: bool = False
    ) -> None:
        """Loads what `save` wrote. Call it before the first step."""

    def abandon(self) -> None:
        """Ends a running step at its next microbatch, because the run is stopping."""

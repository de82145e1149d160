"""What the rest of a run knows of a trainer, whether it is on one device or on many."""

from pathlib import Path
from typing import Any, Protocol

from xdapo.model.description import ModelDescription
from xdapo.trainer.checkpoint_io import Saved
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

    async def has_room_for_copy(self) -> bool:
        """Returns whether every rank has the host memory for a save in the background."""

    async def begin_save(self, folder: Path, version: int, in_background: bool) -> bool:
        """Starts to write the weights and the optimizer's state for a checkpoint of step `version`.

        Training may go on once it returns. False says that the weights are no longer that step's.
        """

    async def finish_save(self) -> Saved:
        """Returns once the files are on the disk. Unlike the others, it holds no later call up."""

    async def find_damage(self, folder: Path, checksums: dict[str, int]) -> str | None:
        """Says which of a checkpoint's files is not as it was written. The ranks share the work."""

    async def restore(
        self, folder: Path, state: dict[str, Any], weights_only: bool = False
    ) -> None:
        """Loads a checkpoint. Call it before the first step."""

    def abandon(self) -> None:
        """Ends a running step at its next microbatch, because the run is stopping."""

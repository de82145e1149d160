"""What the rest of a run knows of a trainer, whether it is on one device or on many."""

from pathlib import Path
from typing import Any, Protocol

from xdapo.types import Batch, Metrics


class Trainer(Protocol):
    async def step(self, batch: Batch) -> Metrics: ...

    async def has_learnt(self) -> bool:
        """Whether any update had a gradient. Like `export`, it waits for a running step."""

    async def export(self, folder: Path) -> None: ...

    async def save(self, folder: Path, version: int) -> dict[str, Any] | None:
        """Its `files` with their checksums, and the `trainer`'s state. None if it has moved on."""

    async def restore(self, folder: Path, state: dict[str, Any]) -> None: ...

    def abandon(self) -> None:
        """Ends a running step at its next pack."""

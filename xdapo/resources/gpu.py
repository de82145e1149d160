"""The memory of a GPU: what its label means, and how much of it tensors can take."""

from dataclasses import dataclass
from typing import Self

GB = 1e9  # bytes


@dataclass(frozen=True)
class Gpu:
    """Describes a GPU by the size of its memory."""

    total: float  # bytes

    @classmethod
    def labelled(cls, gigabytes: float) -> Self:
        """Returns a GPU that is sold with that size. One of "80 GB" has 85 decimal GB."""
        return cls(gigabytes * 85 / 80 * GB)

    @property
    def usable(self) -> float:
        """Returns the bytes left for tensors beside CUDA's contexts, NCCL and fragmentation."""
        return max(self.total - max(self.total * 6 / 85, 2 * GB), 0.0)

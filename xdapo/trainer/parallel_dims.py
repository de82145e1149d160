"""A train worker's place among the others, and the small collectives between them."""

import math
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup


@dataclass(frozen=True)
class ParallelDims:
    """Says which of the trainer's ranks a worker is. The defaults are those of a lone device.

    FSDP shards the model over all the ranks. Those of one sequence-parallel group run the same
    packs, each a slice of their tokens.
    """

    device: torch.device
    rank: int = 0
    world_size: int = 1
    sequence_parallel_group: ProcessGroup | None = None
    ranks_per_node: int = 1

    def rows(self, count: int) -> slice:
        """Returns which of a tensor's `count` rows FSDP gives this rank. It may be none."""
        size = math.ceil(count / self.world_size)
        return slice(min(self.rank * size, count), min((self.rank + 1) * size, count))

    def sum(self, value: Tensor) -> Tensor:
        """Returns the sum of all ranks' values. Every rank must call it."""
        if self.world_size > 1:
            value = value.to(self.device, copy=True)
            dist.all_reduce(value)
        return value

    def any(self, flag: bool) -> bool:
        """Returns whether the flag is true on any rank. Every rank must call it."""
        return bool(self.sum(torch.tensor(int(flag))))

"""A train worker's place among the others, and the small collectives between them."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class ParallelDims:
    device: torch.device
    rank: int = 0
    count: int = 1
    team: Any = None  # the process group that shares each pack, under sequence parallelism

    def sum(self, value: Tensor) -> Tensor:
        if self.count > 1:
            value = value.to(self.device, copy=True)
            dist.all_reduce(value)
        return value

    def any(self, flag: bool) -> bool:
        return bool(self.sum(torch.tensor(int(flag))))

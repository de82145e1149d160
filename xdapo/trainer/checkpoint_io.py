"""Saves each rank's shard of the trainer's tensors, and loads them on any number of ranks.

A shard is a run of a tensor's rows: FSDP2 splits every tensor along its first dimension.
"""

import math
from contextlib import ExitStack
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor

from xdapo.errors import InputError
from xdapo.trainer.parallel_dims import ParallelDims
from xdapo.utils.disk import explain_write_errors, file_checksum, fsync

BUFFERS_FILE = "buffers.safetensors"  # those that a model saves, such as a router's bias


def shard_file(kind: str, rank: int) -> str:
    return f"{kind}-{rank:05d}.safetensors"


@torch.no_grad()
def save_shard(path: Path, tensors: dict[str, Tensor]) -> int:
    """Writes this rank's rows of some tensors, and returns the file's checksum.

    It uses no collective, so one rank's failure stalls no other.
    """
    on_cpu = {name: rows.cpu().contiguous() for name, rows in tensors.items()}
    with explain_write_errors(path):
        save_file({name: rows for name, rows in on_cpu.items() if rows.numel()}, path)
        fsync(path)  # the launcher cannot do that for another node
        return file_checksum(path)


@torch.no_grad()
def load_shard(
    paths: list[Path],
    tensors: dict[str, Tensor],
    shapes: dict[str, tuple[int, ...]],
    dims: ParallelDims,
) -> None:
    """Fills this rank's rows of tensors whose whole shapes are `shapes`.

    `paths` are in the order of the ranks that wrote them.
    """
    wrong_model = f"the checkpoint {paths[0].parent} is not of this model"
    with ExitStack() as stack:
        files = [stack.enter_context(safe_open(path, "pt")) for path in paths]
        names_by_file = [set(file.keys()) for file in files]
        saved = names_by_file[0]  # rank 0 has rows of every tensor that is not empty
        expected = {name for name, shape in shapes.items() if math.prod(shape)}
        # A critic may be turned on or off. A new one starts at zero.
        unmatched = {name for name in saved ^ expected if not name.startswith("value_head.")}
        if unmatched:
            raise InputError(f"{wrong_model}: only one of them has {min(unmatched)}")
        for name in saved & expected:
            pieces = [
                file.get_slice(name)
                for file, names in zip(files, names_by_file, strict=True)
                if name in names
            ]
            row_counts = [piece.get_shape()[0] for piece in pieces]
            shape = (sum(row_counts), *pieces[0].get_shape()[1:])
            wanted = shapes[name] or (1,)  # a scalar is saved as one row
            if shape != wanted:
                raise InputError(f"{wrong_model}: its {name} has the shape {shape}, not {wanted}")
            unfilled = tensors[name]
            start = dims.rank * math.ceil(shape[0] / dims.world_size)  # as FSDP cuts them
            for piece, row_count in zip(pieces, row_counts, strict=True):
                taken = min(row_count - start, len(unfilled))
                if taken > 0:
                    unfilled[:taken] = piece[start : start + taken]
                    unfilled = unfilled[taken:]
                start = max(start - row_count, 0)


@torch.no_grad()
def local_shard(tensor: Tensor) -> Tensor:
    """Returns the rows of a tensor that this rank holds, which are all unless it is sharded."""
    rows: Tensor = torch.atleast_1d(tensor.to_local() if isinstance(tensor, DTensor) else tensor)
    return rows.detach()

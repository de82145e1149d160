"""Tensors on disk as each rank's rows of them, which any number of ranks can read back."""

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
from xdapo.utils.disk import file_checksum, sync, writing


def shard_file(kind: str, rank: int) -> str:
    return f"{kind}-{rank:05d}.safetensors"


@torch.no_grad()
def save_rows(path: Path, tensors: dict[str, Tensor]) -> int:
    """Returns the file's checksum. With no collective, one rank's failure stalls no other."""
    own = {name: rows.cpu().contiguous() for name, rows in tensors.items()}
    with writing(path):
        save_file({name: rows for name, rows in own.items() if rows.numel()}, path)
        sync(path)  # the launcher cannot do that for another node
        return file_checksum(path)


@torch.no_grad()
def load_rows(
    paths: list[Path],
    tensors: dict[str, Tensor],
    shapes: dict[str, tuple[int, ...]],
    ranks: ParallelDims,
) -> None:
    """Fills this rank's rows of tensors whose whole shapes are `shapes`.

    `paths` are in the order of the ranks that wrote them.
    """
    misfit = f"the checkpoint {paths[0].parent} is not of this model"
    with ExitStack() as stack:
        files = [stack.enter_context(safe_open(path, "pt")) for path in paths]
        names = [set(file.keys()) for file in files]
        ours = {name for name, shape in shapes.items() if math.prod(shape)}
        # A critic may be turned on or off. A new one starts at zero.
        if odd := {name for name in names[0] ^ ours if not name.startswith("value_head.")}:
            raise InputError(f"{misfit}: only one of them has {min(odd)}")
        for name in names[0] & ours:
            pieces = [f.get_slice(name) for f, has in zip(files, names, strict=True) if name in has]
            counts = [piece.get_shape()[0] for piece in pieces]
            shape = (sum(counts), *pieces[0].get_shape()[1:])
            if shape != (wanted := shapes[name] or (1,)):
                raise InputError(f"{misfit}: its {name} has the shape {shape}, not {wanted}")
            rest = tensors[name]
            start = ranks.rank * math.ceil(shape[0] / ranks.count)  # as FSDP cuts them
            for piece, count in zip(pieces, counts, strict=True):
                if (taken := min(count - start, len(rest))) > 0:
                    rest[:taken] = piece[start : start + taken]
                    rest = rest[taken:]
                start = max(start - count, 0)


@torch.no_grad()
def own_rows(tensor: Tensor) -> Tensor:
    """Returns the rows of a tensor that this rank holds, which are all unless it is sharded."""
    rows: Tensor = torch.atleast_1d(tensor.to_local() if isinstance(tensor, DTensor) else tensor)
    return rows.detach()

"""Saves each rank's shard of the trainer's tensors, and loads them on any number of ranks.

A shard is a run of a tensor's rows: FSDP2 splits every tensor along its first dimension.
"""

import math
import zlib
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from xdapo.errors import InputError
from xdapo.model.tensor_files import file_layout, read_tensor, shapes_in, tensor_bytes
from xdapo.trainer.parallel_dims import ParallelDims
from xdapo.utils.disk import explain_write_errors, fsync
from xdapo.utils.host_memory import available_host_memory
from xdapo.utils.threads import WorkThread

BUFFERS_FILE = "buffers.safetensors"  # those that a model saves, such as a router's bias

Saved = dict[str, Any]  # `files` with their checksums, and the `trainer` state for a restore

_FREE_MEMORY_FRACTION = 0.75  # the most that the copies of a node's ranks may take


def shard_file(kind: str, rank: int) -> str:
    return f"{kind}-{rank:05d}.safetensors"


def writer_of(file: str) -> int:
    """Returns the rank that wrote a checkpoint's file."""
    return 0 if file == BUFFERS_FILE else int(Path(file).stem.rpartition("-")[2])


def save_files(
    folder: Path,
    files: dict[str, dict[str, Tensor]],
    state: dict[str, Any],
    in_background: bool,
) -> Future[Saved]:
    """Writes a rank's files, and returns as soon as their tensors may change again.

    In the background, a thread writes copies that are kept in host memory until then. Nothing here
    is a collective, so one rank's failure stalls no other.
    """

    def write() -> Saved:
        checksums = {name: save_shard(folder / name, files.pop(name)) for name in list(files)}
        return {"files": checksums, "trainer": state}

    if in_background:
        files = {
            name: {key: rows.detach().to("cpu", copy=True) for key, rows in tensors.items()}
            for name, tensors in files.items()
        }
        writer = WorkThread("xdapo-save")
        saved = writer.submit(write)
        writer.close()
        return saved
    saved = Future()
    saved.set_result(write())
    return saved


def has_room_for_copy(size: int, dims: ParallelDims) -> bool:
    """Returns whether each rank of this node can copy `size` bytes. Ask before any begins to."""
    return size * dims.ranks_per_node <= _FREE_MEMORY_FRACTION * available_host_memory()


def save_shard(path: Path, tensors: dict[str, Tensor]) -> int:
    """Writes this rank's rows of some tensors, and returns the CRC-32 of what it wrote."""
    header, offsets = file_layout({name: rows for name, rows in tensors.items() if rows.numel()})
    checksum = zlib.crc32(header)
    with explain_write_errors(path), path.open("wb") as file:
        file.write(header)
        for name in offsets:
            file.write(data := tensor_bytes(tensors[name]))
            checksum = zlib.crc32(data, checksum)
    fsync(path)  # the launcher cannot do that for another node
    return checksum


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
    by_file = {path: shapes_in(path) for path in paths}
    saved = set(by_file[paths[0]])  # rank 0 has rows of every tensor that is not empty
    expected = {name for name, shape in shapes.items() if math.prod(shape)}
    # A critic may be turned on or off. A new one starts at zero.
    if unmatched := {name for name in saved ^ expected if not name.startswith("value_head.")}:
        raise InputError(f"{wrong_model}: only one of them has {min(unmatched)}")
    for name in saved & expected:
        row_counts = {path: held[name][0] for path, held in by_file.items() if name in held}
        shape = (sum(row_counts.values()), *by_file[paths[0]][name][1:])
        wanted = shapes[name] or (1,)  # a scalar is saved as one row
        if shape != wanted:
            raise InputError(f"{wrong_model}: its {name} has the shape {shape}, not {wanted}")
        unfilled, start = tensors[name], dims.rows(shape[0]).start
        for path, row_count in row_counts.items():
            taken = min(row_count - start, len(unfilled))
            if taken > 0:
                unfilled[:taken] = read_tensor(path, name, slice(start, start + taken))
                unfilled = unfilled[taken:]
            start = max(start - row_count, 0)


@torch.no_grad()
def local_shard(tensor: Tensor) -> Tensor:
    """Returns the rows of a tensor that this rank holds, which are all unless it is sharded."""
    rows: Tensor = torch.atleast_1d(tensor.to_local() if isinstance(tensor, DTensor) else tensor)
    return rows.detach()

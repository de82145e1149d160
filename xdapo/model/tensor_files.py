"""Reads and writes safetensors files a piece at a time, so that no process holds a file whole."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

_DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def shapes_in(path: Path) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each tensor in a file. It reads only the header."""
    with safe_open(path, "pt") as file:
        return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118


def read_tensor(path: Path, name: str, rows: slice | None = None) -> Tensor:
    """Returns a tensor, or some of its rows.

    It opens the file anew, since one that stayed open would keep all that was read in memory.
    """
    with safe_open(path, "pt") as file:
        tensor: Tensor = file.get_tensor(name) if rows is None else file.get_slice(name)[rows]
    return tensor


def file_layout(tensors: Mapping[str, Tensor]) -> tuple[bytes, dict[str, int]]:
    """Returns the header of a file of these tensors, and each one's offset in the file, in order.

    The tensors may be on the meta device. The library's own writer needs them all at once, and
    gives no checksum.
    """
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    starts, end = {}, 0
    # Wider types come first, so that every tensor is aligned.
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
        starts[name], end = end, end + tensor.nbytes
        entries[name] = {
            "dtype": _DTYPE_NAMES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [starts[name], end],
        }
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    return header, {name: len(header) + start for name, start in starts.items()}


def tensor_bytes(tensor: Tensor) -> memoryview:
    """Returns a tensor's bytes. They are a copy only if it is on a GPU or not contiguous."""
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data

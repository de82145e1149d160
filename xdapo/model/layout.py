"""Lays sequences out as one flat row in which every shared beginning appears once.

Siblings share their prompt, groups share their system text, and responses that start alike share
that start. Each sequence adds one segment: its tokens that no earlier sequence holds.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xdapo.types import Ids, Routes

Places = NDArray[np.int64]


@dataclass(frozen=True)
class Layout:
    ids: Ids
    positions: Places  # of each token within its sequences
    paths: list[Places]  # for each sequence, as given: where in the row its tokens are
    segments: list[tuple[int, Places]]  # in row order: its length, and the path that it ends
    routes: Routes | None = None  # of each token, under routing replay


def lay_out(sequences: Sequence[Ids], routes: Sequence[Routes] = ()) -> Layout:
    """With `routes`, tokens are the same only if their experts are too."""
    keys = [_bytes(ids) for ids in sequences]
    if routes:
        keys = [np.hstack([key, _bytes(own)]) for key, own in zip(keys, routes, strict=True)]
    paths: dict[int, Places] = {}
    starts, segments = {}, []
    previous, previous_path = keys[0][:0], np.empty(0, np.int64)
    size = 0
    # In sorted order, a sequence shares most with the one just before it.
    for index in sorted(range(len(keys)), key=lambda i: keys[i].tobytes()):
        starts[index] = shared = _common_length(previous, keys[index])
        added = len(keys[index]) - shared
        path = np.concatenate([previous_path[:shared], np.arange(size, size + added)])
        if added:
            segments.append((added, path))
            size += added
        paths[index] = previous_path = path
        previous = keys[index]

    def in_row(values: Sequence[NDArray[Any]]) -> NDArray[Any]:
        return np.concatenate([values[index][start:] for index, start in starts.items()])

    positions = in_row([np.arange(len(ids)) for ids in sequences])
    in_order = [paths[index] for index in range(len(keys))]
    row_routes = in_row(routes) if routes else None
    return Layout(in_row(sequences), positions, in_order, segments, row_routes)


def _bytes(values: NDArray[Any]) -> NDArray[np.uint8]:
    """A row for each token."""
    return np.ascontiguousarray(values).reshape(len(values), -1).view(np.uint8)


def _common_length(a: NDArray[np.uint8], b: NDArray[np.uint8]) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) // a.shape[1] if len(differences) else length

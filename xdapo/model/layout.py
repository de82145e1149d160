"""Packs sequences into one flat row of tokens, in which every shared prefix appears once.

Siblings share their prompt, groups share their system text, and responses that start alike share
that start. A sequence's path is the indices of all its tokens in the row. Its segment is the end of
that path which no earlier sequence holds:

    sequences   a b c, a b d e
    row         a b c d e
    paths       [0, 1, 2], [0, 1, 3, 4]
    segments    a b c, d e
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xdapo.types import Ids, Routes

RowIndices = NDArray[np.int64]
Segment = tuple[int, RowIndices]  # its length, and the path that it ends


@dataclass(frozen=True)
class Layout:
    """Holds a packed row, and says where each sequence is in it."""

    ids: Ids
    positions: RowIndices  # of each token within its sequences
    paths: list[RowIndices]  # for each sequence, as given: where in the row its tokens are
    segments: list[Segment]  # in row order
    routes: Routes | None = None  # of each token, under routing replay


def lay_out(sequences: Sequence[Ids], routes: Sequence[Routes] = ()) -> Layout:
    """Packs the sequences. With `routes`, two tokens are shared only if their experts match too."""
    keys = [_token_bytes(ids) for ids in sequences]
    if routes:
        keys = [
            np.hstack([key, _token_bytes(experts)])
            for key, experts in zip(keys, routes, strict=True)
        ]
    paths: dict[int, RowIndices] = {}
    starts, segments = {}, []
    previous, previous_path = keys[0][:0], np.empty(0, np.int64)
    size = 0
    # In sorted order, a sequence shares most with the one just before it.
    for index in sorted(range(len(keys)), key=lambda i: keys[i].tobytes()):
        starts[index] = shared = _common_prefix_length(previous, keys[index])
        added = len(keys[index]) - shared
        path = np.concatenate([previous_path[:shared], np.arange(size, size + added)])
        if added:
            segments.append((added, path))
            size += added
        paths[index] = previous_path = path
        previous = keys[index]

    def in_row(values: Sequence[NDArray[Any]]) -> NDArray[Any]:
        return np.concatenate([values[index][start:] for index, start in starts.items()])

    return Layout(
        ids=in_row(sequences),
        positions=in_row([np.arange(len(ids)) for ids in sequences]),
        paths=[paths[index] for index in range(len(keys))],
        segments=segments,
        routes=in_row(routes) if routes else None,
    )


def _token_bytes(values: NDArray[Any]) -> NDArray[np.uint8]:
    """Returns each token's values as bytes, [tokens, bytes]."""
    return np.ascontiguousarray(values).reshape(len(values), -1).view(np.uint8)


def _common_prefix_length(a: NDArray[np.uint8], b: NDArray[np.uint8]) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) // a.shape[1] if len(differences) else length

"""Lays sequences out as one flat row in which every shared beginning appears once.

Siblings share their prompt, groups share their system text, and responses that start alike share
that start. Each sequence adds one segment: its tokens that no earlier sequence holds.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from xdapo.rollout import Ids

Places = NDArray[np.int64]


@dataclass(frozen=True)
class Layout:
    ids: Ids
    positions: Places  # of each token within its sequences
    paths: list[Places]  # for each sequence, as given: where in the row its tokens are
    segments: list[tuple[int, Places]]  # in row order: its length, and the path that it ends


def lay_out(sequences: Sequence[Ids]) -> Layout:
    paths: dict[int, Places] = {}
    ids, positions, segments = [], [], []
    previous, previous_path = np.empty(0, np.int32), np.empty(0, np.int64)
    size = 0
    # In sorted order, a sequence shares most with the one just before it.
    for index in sorted(range(len(sequences)), key=lambda i: sequences[i].tobytes()):
        sequence = sequences[index]
        shared = _common_length(previous, sequence)
        added = len(sequence) - shared
        path = np.concatenate([previous_path[:shared], np.arange(size, size + added)])
        if added:
            ids.append(sequence[shared:])
            positions.append(np.arange(shared, len(sequence)))
            segments.append((added, path))
            size += added
        paths[index] = previous_path = path
        previous = sequence
    in_order = [paths[index] for index in range(len(sequences))]
    return Layout(np.concatenate(ids), np.concatenate(positions), in_order, segments)


def _common_length(a: Ids, b: Ids) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length

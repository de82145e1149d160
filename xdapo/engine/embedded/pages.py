"""Tracks, on the host, which pages of the KV cache belong to which rows.

Rows that begin alike share their full pages, and a page is free once no row refers to it. A page
that is partly filled has one owner, who writes to it, so a fork copies that page and no other.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from xdapo.types import Ids

Indices = NDArray[np.int64]

NULL_PAGE = 0  # belongs to no row: it pads the table, and a CUDA graph's spare rows write to it


class PageTable:
    """Allocates pages to rows by reference counting. `pages` does not count the null page."""

    def __init__(self, pages: int, page_size: int, max_length: int) -> None:
        self.total = pages
        self.page_size = page_size
        self.row_pages = self.pages_for(max_length)  # the most that one row can have
        self.lengths: Indices = np.zeros(0, np.int64)  # the tokens of each row
        self._rows = np.zeros((0, self.row_pages), np.int32)
        self._references = np.zeros(1 + pages, np.int32)
        self.clear()

    @property
    def free(self) -> int:
        return len(self._references) - int(np.count_nonzero(self._references))

    @property
    def rows(self) -> NDArray[np.int32]:
        """The pages of each row in order, padded with the null page to the longest row's."""
        return self._rows[:, : self.pages_for(int(self.lengths.max(initial=0)))]

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def clear(self) -> None:
        self._rows, self.lengths = self._rows[:0], self.lengths[:0]
        self._references[:] = 0
        self._references[NULL_PAGE] = 1

    def add(self, sequences: Sequence[Ids]) -> list[Indices]:
        """Appends a row for each sequence, and returns the slots that its last tokens must fill.

        Its other tokens are in pages that it shares with an earlier one of these sequences.
        """
        size = self.page_size
        rows = np.full((len(sequences), self.row_pages), NULL_PAGE, np.int32)
        known: dict[tuple[int, bytes], int] = {}  # full pages, by the page before and their tokens
        slots = []
        for row, ids in zip(rows, sequences, strict=True):
            count = self.pages_for(len(ids))
            contents = [ids[n * size : (n + 1) * size].tobytes() for n in range(len(ids) // size)]
            shared, page = 0, NULL_PAGE
            while shared < len(contents) and (page, contents[shared]) in known:
                row[shared] = page = known[page, contents[shared]]
                shared += 1
            self._references[row[:shared]] += 1
            row[shared:count] = self._allocate(count - shared)
            for content, new_page in zip(
                contents[shared:], row[shared:count].tolist(), strict=False
            ):
                known[page, content] = new_page
                page = new_page
            positions = np.arange(shared * size, len(ids))
            slots.append(row[positions // size].astype(np.int64) * size + positions % size)
        self._rows = np.concatenate([self._rows, rows])
        self.lengths = np.concatenate([self.lengths, [len(ids) for ids in sequences]])
        return slots

    def can_decode(self, parents: Sequence[int]) -> bool:
        """Returns whether there are enough pages for `advance`."""
        if len(parents) <= self.free:
            return True
        kept = np.unique(parents)
        in_use = np.zeros(len(self._references), bool)
        in_use[self.rows[kept]] = True
        # Each new row needs a page, but for a first child whose parent's last page has room.
        inherited = np.count_nonzero(self.lengths[kept] % self.page_size)
        return bool(in_use[1:].sum() + len(parents) - inherited <= self.total)

    def advance(self, parents: Sequence[int]) -> tuple[Indices, Indices]:
        """Replaces the rows: row i is the old row parents[i], with a slot for one more token.

        Returns the pages whose contents must be copied, and the pages to copy them to.
        """
        children = np.bincount(parents, minlength=len(self.lengths))
        for row in np.flatnonzero(children != 1):
            pages = self._rows[row, : self.pages_for(self.lengths[row])]
            self._references[pages] += children[row] - 1
        if not np.array_equal(parents, np.arange(len(self.lengths))):
            self._rows, self.lengths = self._rows[parents], self.lengths[parents]
        last, filled = np.divmod(self.lengths, self.page_size)
        is_fork = np.ones(len(parents), bool)
        is_fork[np.unique(parents, return_index=True)[1]] = False  # a first child keeps the page
        copying = np.flatnonzero(is_fork & (filled > 0))
        sources = self._rows[copying, last[copying]].astype(np.int64)
        np.subtract.at(self._references, sources, 1)
        allocating = np.flatnonzero(is_fork | (filled == 0))
        self._rows[allocating, last[allocating]] = self._allocate(len(allocating))
        self.lengths = self.lengths + 1
        return sources, self._rows[copying, last[copying]].astype(np.int64)

    def _allocate(self, count: int) -> Indices:
        # The lowest first: on a CPU, pages that are never touched then take no memory.
        pages = np.flatnonzero(self._references == 0)[:count]
        assert len(pages) == count, "the scheduler makes room before it asks for pages"
        self._references[pages] = 1
        return pages

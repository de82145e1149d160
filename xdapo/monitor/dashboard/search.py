"""Serves the list of a file's samples, and finds those whose problem or response holds a text."""

from collections.abc import Iterator
from functools import partial

from xdapo.checkpoint.folder import path_of
from xdapo.monitor.dashboard.reader import Row, RunReader
from xdapo.monitor.dashboard.samples import list_entries, texts_of

_FILES_KEPT = 3  # the list's, and a comparison's two; an index is about as large as its file
_SEPARATOR = b"\xff"  # no UTF-8 text holds it, so no match spans two texts


class SampleIndex:
    """Holds one file's list and texts in memory, so that a search need not read the file again."""

    def __init__(self, reader: RunReader, path: str) -> None:
        self._stamp = str(reader.stamp(path))
        self._texts: dict[int, bytes] = {}  # by the offset of their line

        def noting_texts() -> Iterator[tuple[int, Row]]:
            for offset, row in reader.lines(path):
                self._texts[offset] = _SEPARATOR.join(map(_searchable, texts_of(row)))
                yield offset, row

        self._entries = list_entries(noting_texts())

    def listing(self, problem_id: str | None = None) -> Row:
        """Returns a short entry for each response, or for each response to one problem."""
        rows = [row for row in self._entries if problem_id in (None, str(row["problem_id"]))]
        return {"rows": rows, "total": len(self._entries), "stamp": self._stamp}

    def search(self, text: str) -> list[int]:
        """Returns the offsets of the samples that hold the text."""
        wanted = _searchable(text)
        return [offset for offset, texts in self._texts.items() if wanted in texts]


def index_of(reader: RunReader, file: str) -> SampleIndex:
    """Returns the index of a file of samples, such as "step-000001", as the file is now."""
    path = path_of(file)
    return reader.cached_briefly(path, "index", partial(SampleIndex, reader, path), _FILES_KEPT)


def _searchable(text: str) -> bytes:
    """Returns a text in lower case and on one line, as `searchable` in samples.js does."""
    return text.lower().encode(errors="surrogatepass").replace(b"\n", b" ")

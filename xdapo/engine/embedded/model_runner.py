"""The model's side of generation: rows of tokens whose keys and values are cached.

A row is one distinct sequence. Requests that have drawn the same tokens so far share a row, which
forks when they part.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.utils import ModelOutput

from xdapo.engine.embedded.graphs import GraphedSteps
from xdapo.engine.embedded.kv_cache import KVCache
from xdapo.engine.embedded.pages import Indices
from xdapo.errors import RunError
from xdapo.kernels.cpu.generation import cpu_generation_forwards
from xdapo.kernels.forwards import Forwards, patch_forwards
from xdapo.model.attention import PackedAttention, run_packed
from xdapo.model.backbone import run_backbone, run_plain
from xdapo.model.layout import lay_out
from xdapo.model.paged_attention import PAGE_SIZE, BlockTable, DecodeAttention, paged_attention
from xdapo.model.routing import RouteRecorder
from xdapo.types import Ids, Routes

_PREFILL_TOKENS = 8192  # of one pass, unless a single sequence is longer
# The fraction of the pages that admission leaves free for the running rows to grow into. With less,
# a preempted group would come back, and be prefilled again, only to be preempted soon after.
_HEADROOM = 1 / 8


class ModelRunner(ABC):
    """Runs the model's forward passes for a scheduler, and keeps the rows' KV cache.

    The methods about pages default to no limit, for a runner whose cache is not paged.
    """

    def __init__(self, model: PreTrainedModel, max_rows: int, records_routes: bool = False) -> None:
        self._model = model
        self._max_rows = max_rows
        self._recorder = RouteRecorder(model) if records_routes else None
        self._routes: list[Routes] = []

    def capacity(self) -> int:
        """Returns the most rows that it can hold."""
        return self._max_rows

    def pages_needed(self, prompts: list[Ids], lengths: list[int]) -> int:
        """Returns the most pages that requests take to start, given their lengths so far."""
        return 0

    def page_budget(self, requests: int) -> float:
        """Returns the pages that new requests may take, if this many will then be running."""
        return math.inf

    def can_decode(self, parents: list[int]) -> bool:
        """Returns whether it has the memory for `decode` with these parents."""
        return True

    @abstractmethod
    def prefill(self, sequences: list[Ids]) -> Tensor:
        """Prefills a new row for each sequence. Returns their next logits, [rows, vocabulary]."""

    @abstractmethod
    def decode(self, parents: list[int], tokens: list[int]) -> Tensor:
        """Decodes one token, and returns the next logits, [rows, vocabulary].

        The new row i is the old row `parents[i]` followed by `tokens[i]`. An old row that is named
        twice forks, and one that is not named is dropped.
        """

    @abstractmethod
    def drop_rows(self) -> None:
        """Forgets all rows, but may keep their memory for the next ones."""

    def release(self) -> None:
        """Drops the rows and gives their memory back. It must follow any change of weights."""
        self.drop_rows()
        self._routes = []  # of a step that failed

    def take_routes(self) -> list[Routes]:
        """Returns the experts of the tokens read for each row of logits since the last call."""
        routes, self._routes = self._routes, []
        return routes

    def _record_routes(self, row_tokens: Iterable[Indices | list[int] | slice]) -> None:
        """Keeps the last forward pass's experts, given the indices in it of each row's tokens."""
        if self._recorder:
            routes = self._recorder.last()
            self._routes += [routes[indices] for indices in row_tokens]


class PagedRunner(ModelRunner):
    """Runs all rows in one forward pass, over a paged KV cache.

    `forwards` builds faster forward functions for the model's modules, by default those for a CPU.
    It is called again after each `release`, since they may hold copies of the weights.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        max_rows: int,
        max_length: int,
        memory_fraction: float,
        records_routes: bool = False,
        *,
        attend: DecodeAttention = paged_attention,
        forwards: Callable[[], Forwards] | None = None,
        page_size: int = PAGE_SIZE,
    ) -> None:
        super().__init__(model, max_rows, records_routes)
        self.uses_graphs = False
        self._attend = attend
        self._make_forwards = forwards or partial(cpu_generation_forwards, model)
        self._make_cache = partial(KVCache, model, max_rows, max_length, memory_fraction, page_size)
        self._graphs: GraphedSteps | None = None
        self._forwards: Forwards | None = None
        self._cache: KVCache | None = None

    @property
    def cache(self) -> KVCache:
        """The KV cache, which is allocated when it is first needed after a `release`."""
        if self._cache is None:
            self._cache = self._make_cache()
        return self._cache

    def pages_needed(self, prompts: list[Ids], lengths: list[int]) -> int:
        table = self.cache.table
        shared = [len(prompt) // table.page_size for prompt in prompts]
        distinct = dict(zip((prompt.tobytes() for prompt in prompts), shared, strict=True))
        # One more token each, since siblings that share a row are about to fork.
        unshared = sum(table.pages_for(length + 1) for length in lengths)
        return unshared - sum(shared) + sum(distinct.values())

    def page_budget(self, requests: int) -> float:
        table = self.cache.table
        if requests * table.row_pages <= table.total:  # they cannot run out; true of any single one
            return math.inf
        return table.free - _HEADROOM * table.total

    def can_decode(self, parents: list[int]) -> bool:
        return self.cache.table.can_decode(parents)

    def _using_kernels(self) -> AbstractContextManager[None]:
        if self._forwards is None:
            self._forwards = self._make_forwards()
        return patch_forwards(self._forwards)

    def prefill(self, sequences: list[Ids]) -> Tensor:
        slots = self.cache.table.add(sequences)
        starts, room = [], 0  # the first sequence of each pass, and the tokens left in the last
        for index, sequence in enumerate(sequences):
            if len(sequence) > room:
                starts.append(index)
                room = _PREFILL_TOKENS
            room -= len(sequence)
        passes = map(slice, starts, [*starts[1:], None])
        with self._using_kernels():
            return torch.cat([self._prefill(sequences[part], slots[part]) for part in passes])

    def _prefill(self, sequences: list[Ids], slots: list[Indices]) -> Tensor:
        """Runs one packed forward pass, and returns each sequence's next logits.

        The keys and values of a sequence's last tokens go into its `slots`. Those of its earlier
        tokens are in pages that it shares.
        """
        cache, device = self.cache, self._model.device
        layout = lay_out(sequences)
        uncached = [
            path[len(path) - len(row_slots) :]
            for path, row_slots in zip(layout.paths, slots, strict=True)
        ]
        sources = torch.as_tensor(np.concatenate(uncached), device=device)
        targets = torch.as_tensor(np.concatenate(slots), device=device)
        packed = PackedAttention(layout, device)

        def attention(
            layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
        ) -> Tensor:
            cache.write(layer, targets, key[sources], value[sources])
            return packed(layer, query, key, value, scale, window)

        hidden = run_packed(self._model, layout, attention)
        self._record_routes(layout.paths)
        return self._logits(hidden[[int(path[-1]) for path in layout.paths]])

    def decode(self, parents: list[int], tokens: list[int]) -> Tensor:
        table, device = self.cache.table, self._model.device
        self.cache.copy_pages(*table.advance(parents))
        ids = torch.tensor(tokens, device=device)
        lengths = torch.tensor(table.lengths, device=device)
        pages = torch.tensor(table.rows, device=device)
        if self.uses_graphs and not self._graphs:
            self._graphs = GraphedSteps(self._step, self._max_rows, table.row_pages, device)
        step = self._graphs or self._step
        with self._using_kernels():
            logits = self._logits(step(ids, lengths, pages))
        self._record_routes([row] for row in range(len(tokens)))
        return logits

    def _step(self, ids: Tensor, lengths: Tensor, pages: Tensor) -> Tensor:
        """Runs the backbone on one new token for each row, and returns [rows, hidden size]."""
        cache, positions = self.cache, lengths - 1
        table = BlockTable(pages, lengths, cache.table.page_size)
        slots = table.slots(positions[:, None])[:, 0]

        def attention(
            layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
        ) -> Tensor:
            cache.write(layer, slots, key, value)
            return self._attend(query, *cache.layers[layer], table, scale, window)

        return run_backbone(self._model, ids, positions, attention)

    def _logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._model.get_output_embeddings()(hidden)
        return logits

    def drop_rows(self) -> None:
        if self._cache:
            self._cache.table.clear()

    def release(self) -> None:
        super().release()
        if self._graphs and self._graphs.has_failed:
            self.uses_graphs = False
        self._cache = self._graphs = self._forwards = None


class NoRunner(ModelRunner):
    """Stands in for the runner of a model that has not got its weights yet."""

    def prefill(self, sequences: list[Ids]) -> Tensor:
        raise RuntimeError("the engine has no weights yet")

    def decode(self, parents: list[int], tokens: list[int]) -> Tensor:
        raise RuntimeError("the engine has no weights yet")

    def drop_rows(self) -> None:
        """Does nothing, since it holds no rows."""


class FallbackRunner(ModelRunner):
    """Runs one row at a time through the model's own forward pass: slow, but always right."""

    def __init__(self, model: PreTrainedModel, max_rows: int, records_routes: bool = False) -> None:
        super().__init__(model, max_rows, records_routes)
        self._caches: list[dict[str, Any]] = []  # for each row, the arguments that continue it
        with torch.no_grad():
            token = torch.zeros(1, dtype=torch.long, device=model.device)
            caches = _cache_of(run_plain(model, token, keep=1, use_cache=True))
        # transformers' cache obeys a window in the config even if the model's attention does not.
        self._sliding_caches = [
            name for name, cache in caches.items() if _is_sliding_window_cache(cache)
        ]

    def prefill(self, sequences: list[Ids]) -> Tensor:
        return torch.stack([self._append(ids.tolist(), self._new_cache()) for ids in sequences])

    def _new_cache(self) -> dict[str, Any]:
        return {name: DynamicCache() for name in self._sliding_caches}

    def decode(self, parents: list[int], tokens: list[int]) -> Tensor:
        old_caches, self._caches = self._caches, []
        # A row's last child takes over its cache, and the others copy it.
        last_child = {parent: row for row, parent in enumerate(parents)}
        logits = []
        for row, (parent, token) in enumerate(zip(parents, tokens, strict=True)):
            cache = old_caches[parent]
            if last_child[parent] != row:
                cache = copy.deepcopy(cache)
            logits.append(self._append([token], cache))
        return torch.stack(logits)

    def _append(self, ids: list[int], cache: dict[str, Any]) -> Tensor:
        """Adds a row that continues `cache` with `ids`, and returns its next logits."""
        row = torch.tensor(ids, device=self._model.device)
        output = run_plain(self._model, row, keep=1, use_cache=True, **cache)
        self._record_routes([slice(None)])
        self._caches.append(_cache_of(output))
        logits: Tensor = output.logits[0, -1]
        return logits

    def drop_rows(self) -> None:
        self._caches = []


def _cache_of(output: ModelOutput) -> dict[str, Any]:
    """Returns the cache in a model's output, as the keyword argument that passes it back in."""
    # Its name differs between architectures and between releases of transformers.
    for name in ("cache", "past_key_values", "cache_params"):
        if name in output:
            return {name: output[name]}
    raise RunError("the embedded engine cannot run this model, which returns no cache")


def _is_sliding_window_cache(cache: Any) -> bool:
    """Returns whether a cache differs from the default one only in that it drops old keys."""
    if type(cache) is not DynamicCache:
        return False
    kinds = {type(layer) for layer in cache.layers}
    return kinds - {DynamicLayer} == {DynamicSlidingWindowLayer}

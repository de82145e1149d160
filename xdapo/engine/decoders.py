"""The model's side of generation: rows of tokens whose keys and values are cached.

A row is one distinct sequence. Requests that have drawn the same tokens so far share a row, which
forks when they part.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from xdapo.engine.graphs import GraphedSteps
from xdapo.errors import RunError
from xdapo.kernels.cpu.generation import packed_forwards
from xdapo.kernels.forwards import Forwards, using
from xdapo.model.attention import PackedAttention, run_packed
from xdapo.model.layout import lay_out
from xdapo.model.routing import RouteRecorder
from xdapo.model.trunk import key_shape, run_plain, run_trunk
from xdapo.rollout import Ids, Routes

_PREFILL_TOKENS = 8192  # of one pass, unless a single sequence is longer
# Not cuDNN, which builds a new graph for every key length.
_DECODE_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Decoder(ABC):
    def __init__(self, model: Any, max_rows: int, records_routes: bool = False) -> None:
        self._model = model
        self._max_rows = max_rows
        self._recorder = RouteRecorder(model) if records_routes else None
        self._routes: list[Routes] = []

    def capacity(self) -> int:
        """The most rows that it can hold."""
        return self._max_rows

    @abstractmethod
    def add(self, sequences: list[Ids]) -> Tensor:
        """Appends a row for each sequence, and returns their next logits."""

    @abstractmethod
    def advance(self, parents: list[int], tokens: list[int]) -> Tensor:
        """Replaces the rows: row i is the old row parents[i] and tokens[i]. Returns next logits."""

    @abstractmethod
    def drop_rows(self) -> None: ...

    def release(self) -> None:
        """Drops the rows and gives their memory back. It must follow any change of weights."""
        self.drop_rows()
        self._routes = []  # of a step that failed

    def take_routes(self) -> list[Routes]:
        """For each row of logits since the last call: the experts of the tokens that it read."""
        routes, self._routes = self._routes, []
        return routes

    def _note_routes(self, places: Iterable[Any]) -> None:
        if self._recorder:
            routes = self._recorder.last()
            self._routes += [routes[own] for own in places]


class BatchedDecoder(Decoder):
    """All rows in one forward pass, over one preallocated cache."""

    def __init__(
        self,
        model: Any,
        max_rows: int,
        max_length: int,
        memory_fraction: float,
        records_routes: bool = False,
    ) -> None:
        super().__init__(model, max_rows, records_routes)
        self.uses_graphs = False
        self._graphs: GraphedSteps | None = None
        self._forwards: Forwards | None = None
        self._max_length = max_length
        self._memory_fraction = memory_fraction
        self._cache: Tensor | None = None  # [layers, key and value, slots, heads, length, size]
        self._slots: list[int] = []  # of each row; always a permutation of 0 to rows - 1
        self._lengths: list[int] = []  # of each row

    def capacity(self) -> int:
        return self._allocated().shape[2]

    def _cpu_layers(self) -> AbstractContextManager[None]:
        if self._forwards is None:
            self._forwards = packed_forwards(self._model)
        return using(self._forwards)

    def _allocated(self) -> Tensor:
        if self._cache is None:
            config = self._model.config.get_text_config()
            heads, size = key_shape(config)
            row = heads, self._max_length, size
            layers, dtype, device = config.num_hidden_layers, self._model.dtype, self._model.device
            row_bytes = layers * 2 * int(np.prod(row)) * dtype.itemsize
            slots = min(
                self._max_rows, int(self._memory_fraction * _free_bytes(device) // row_bytes)
            )
            if not slots:
                raise RunError(
                    f"one request's KV cache ({row_bytes / 1e9:.2g} GB) does not fit in "
                    "engine.memory_fraction of the free memory"
                )
            # Zeros, since a masked position is still multiplied and must not hold NaN.
            self._cache = torch.zeros((layers, 2, slots, *row), dtype=dtype, device=device)
        return self._cache

    def add(self, sequences: list[Ids]) -> Tensor:
        passes: list[list[Ids]] = []
        room = 0
        for sequence in sequences:
            if len(sequence) > room:
                passes.append([])
                room = _PREFILL_TOKENS
            passes[-1].append(sequence)
            room -= len(sequence)
        with self._cpu_layers():
            return torch.cat([self._prefill(part) for part in passes])

    def _prefill(self, sequences: list[Ids]) -> Tensor:
        cache, device = self._allocated(), self._model.device
        layout = lay_out(sequences)
        lengths = [len(sequence) for sequence in sequences]
        new_slots = np.arange(len(sequences)) + len(self._slots)
        slots = torch.as_tensor(np.repeat(new_slots, lengths), device=device)
        sources = torch.as_tensor(np.concatenate(layout.paths), device=device)
        positions = torch.as_tensor(layout.positions, device=device)[sources]
        packed = PackedAttention(layout, device)

        def attention(
            layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
        ) -> Tensor:
            cache[layer, 0][slots, :, positions] = key[sources]
            cache[layer, 1][slots, :, positions] = value[sources]
            return packed(layer, query, key, value, scale, window)

        hidden = run_packed(self._model, layout, attention)
        self._note_routes(layout.paths)
        self._slots += new_slots.tolist()
        self._lengths += lengths
        return self._logits(hidden[[int(path[-1]) for path in layout.paths]])

    def advance(self, parents: list[int], tokens: list[int]) -> Tensor:
        self._rearrange(parents)
        device, by_slot = self._model.device, np.argsort(self._slots)
        ids = torch.as_tensor(np.array(tokens)[by_slot], device=device)
        positions = torch.as_tensor(np.array(self._lengths)[by_slot], device=device)
        self._lengths = [length + 1 for length in self._lengths]
        if self.uses_graphs and not self._graphs:
            self._graphs = GraphedSteps(self._step, self.capacity(), self._max_length, device)
        with self._cpu_layers(), sdpa_kernel(_DECODE_KERNELS):
            hidden = (self._graphs or self._step)(ids, positions, max(self._lengths))
            logits = self._logits(hidden[self._slots])
        self._note_routes([slot] for slot in self._slots)
        return logits

    def _step(self, ids: Tensor, positions: Tensor, length: int) -> Tensor:
        attention = _CachedAttention(self._allocated()[:, :, : len(ids), :, :length], positions)
        return run_trunk(self._model, ids, positions, attention)

    def _rearrange(self, parents: list[int]) -> None:
        """Keeps the rows in the first slots, so that attention reads views and copies nothing."""
        cache, count = self._allocated(), len(parents)
        sources = [self._slots[parent] for parent in parents]
        heirs = {slot: row for row, slot in enumerate(sources) if slot < count}
        free = (slot for slot in range(count) if slot not in heirs)
        self._lengths = [self._lengths[parent] for parent in parents]
        self._slots = []
        for row, (source, length) in enumerate(zip(sources, self._lengths, strict=True)):
            slot = source if heirs.get(source) == row else next(free)
            if slot != source:
                cache[:, :, slot, :, :length] = cache[:, :, source, :, :length]
            self._slots.append(slot)

    def _logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._model.get_output_embeddings()(hidden)
        return logits

    def drop_rows(self) -> None:
        self._slots, self._lengths = [], []

    def release(self) -> None:
        super().release()
        if self._graphs and self._graphs.has_failed:
            self.uses_graphs = False
        self._cache = self._graphs = self._forwards = None


class _CachedAttention:
    """One new token for each slot, against all of that slot's keys."""

    def __init__(self, cache: Tensor, positions: Tensor) -> None:
        self._cache = cache
        self._positions = positions
        self._slots = torch.arange(len(positions), device=positions.device)
        self._masks: dict[int | None, Tensor] = {}

    def __call__(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
    ) -> Tensor:
        keys, values = self._cache[layer]
        keys[self._slots, :, self._positions] = key
        values[self._slots, :, self._positions] = value
        # The query heads of a key head pose as its query positions, so no key is repeated.
        grouped = query.unflatten(1, (key.shape[1], -1))
        output = scaled_dot_product_attention(
            grouped, keys, values, self._mask(window), scale=scale
        )
        return output.flatten(1, 2)

    def _mask(self, window: int | None) -> Tensor:
        if window not in self._masks:
            length = self._cache.shape[4]
            back = self._positions[:, None] - torch.arange(length, device=self._positions.device)
            blocked = (back < 0) | (back >= (window or length))
            mask = self._cache.new_zeros(blocked.shape).masked_fill_(blocked, -torch.inf)
            self._masks[window] = mask[:, None, None]
        return self._masks[window]


def _free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return int(psutil.virtual_memory().available)
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


class PlainDecoder(Decoder):
    """One row at a time, through the model's own forward pass: slow, and always right."""

    def __init__(self, model: Any, max_rows: int, records_routes: bool = False) -> None:
        super().__init__(model, max_rows, records_routes)
        self._caches: list[dict[str, Any]] = []  # for each row, the arguments that continue it
        with torch.no_grad():
            token = torch.zeros(1, dtype=torch.long, device=model.device)
            own = _cache_of(run_plain(model, token, 1, use_cache=True))
        # transformers' cache obeys a window in the config even if the model's attention does not.
        self._to_replace = [name for name, cache in own.items() if _only_slides(cache)]

    def add(self, sequences: list[Ids]) -> Tensor:
        return torch.stack([self._append(ids.tolist(), self._new_cache()) for ids in sequences])

    def _new_cache(self) -> dict[str, Any]:
        return {name: DynamicCache() for name in self._to_replace}

    def advance(self, parents: list[int], tokens: list[int]) -> Tensor:
        old, self._caches = self._caches, []
        heirs = {parent: row for row, parent in enumerate(parents)}  # the last child needs no copy
        logits = []
        for row, (parent, token) in enumerate(zip(parents, tokens, strict=True)):
            cache = old[parent] if heirs[parent] == row else copy.deepcopy(old[parent])
            logits.append(self._append([token], cache))
        return torch.stack(logits)

    def _append(self, ids: list[int], cache: dict[str, Any]) -> Tensor:
        row = torch.tensor(ids, device=self._model.device)
        output = run_plain(self._model, row, 1, use_cache=True, **cache)
        self._note_routes([slice(None)])
        self._caches.append(_cache_of(output))
        logits: Tensor = output.logits[0, -1]
        return logits

    def drop_rows(self) -> None:
        self._caches = []


def _cache_of(output: Any) -> dict[str, Any]:
    # Its name differs between architectures and between releases of transformers.
    for name in ("cache", "past_key_values", "cache_params"):
        if name in output:
            return {name: output[name]}
    raise RunError("the embedded engine cannot run this model, which returns no cache")


def _only_slides(cache: Any) -> bool:
    """Whether it differs from a plain cache only in that it drops old keys."""
    kinds = {type(layer) for layer in cache.layers} if type(cache) is DynamicCache else set()
    return kinds - {DynamicLayer} == {DynamicSlidingWindowLayer}

"""Attention over a packed row, with no mask over the whole row.

Each segment's tokens attend to that segment's path: see layout.py for both words.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from xdapo.model.backbone import Attention, run_backbone
from xdapo.model.layout import Layout, Segment

KEYS_PER_TOKEN = 2  # how many key rows attention may gather at once, for each token of a pack
_MAX_FLASH_HEAD_SIZE = 256
_VARLEN_HAS_GQA = "enable_gqa" in inspect.signature(varlen_attn).parameters

# The device types and dtypes for which flash attention has passed its check. Like torch's choice of
# its version, this is process-wide.
flash_enabled: set[tuple[str, torch.dtype]] = set()


def run_packed(
    model: PreTrainedModel, layout: Layout, attention: Attention | None = None
) -> Tensor:
    """Returns the last hidden states of a layout's row, [tokens, hidden size]."""
    ids = torch.as_tensor(layout.ids, dtype=torch.long, device=model.device)
    positions = torch.as_tensor(layout.positions, device=model.device)
    return run_backbone(model, ids, positions, attention or PackedAttention(layout, model.device))


class PackedAttention:
    """An `Attention` that gathers each segment's keys, a slice of the segments at a time.

    A shared prompt is gathered once for each response, which could outgrow the row many times over.
    So a slice holds at most `KEYS_PER_TOKEN` keys for each of `pack_tokens`, or for each of the
    row's tokens if those are more.
    """

    def __init__(self, layout: Layout, device: torch.device, pack_tokens: int = 0) -> None:
        limit = KEYS_PER_TOKEN * max(pack_tokens, len(layout.ids))
        masks = _CausalMasks(max(len(path) for _, path in layout.segments))
        self.slices = [
            Segments(part, device, masks) for part in _split_segments(layout.segments, limit)
        ]

    def __call__(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
    ) -> Tensor:
        suits_flash = query.shape[-1] == value.shape[-1] <= _MAX_FLASH_HEAD_SIZE
        uses_flash = suits_flash and _has_flash(query.device, query.dtype)
        attend = Segments.flash_attention if uses_flash else Segments.masked_attention
        if len(self.slices) == 1:
            return attend(self.slices[0], query, key, value, scale, window)
        queries = query.split([sum(part.query_lengths) for part in self.slices])
        outputs = [
            _recomputed(attend, part, part_query, key, value, scale, window)
            for part, part_query in zip(self.slices, queries, strict=True)
        ]
        return torch.cat(outputs)

    def run_recurrent(
        self, layer: int, mixer: Callable[[Tensor], Tensor], hidden: Tensor
    ) -> Tensor:
        """Runs a recurrent layer along each path. `hidden` is [1, tokens, hidden size]."""
        if len(self.slices) == 1:
            return self.slices[0].run_recurrent(mixer, hidden)
        return torch.cat(
            [_recomputed(part.run_recurrent, mixer, hidden) for part in self.slices], dim=1
        )


def _split_segments(segments: list[Segment], limit: int) -> Iterator[list[Segment]]:
    """Yields runs of consecutive segments whose paths hold at most `limit` tokens together."""
    start = keys = 0
    for index, (_, path) in enumerate(segments):
        if keys + len(path) > limit:
            yield segments[start:index]
            start, keys = index, 0
        keys += len(path)
    yield segments[start:]


def _recomputed(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Calls a function whose gathered keys are not kept: backward gathers them again."""
    if not torch.is_grad_enabled():
        return function(*arguments)
    output: Tensor = checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)
    return output


class _CausalMasks:
    """Caches the longest path's additive mask for each window. A segment's mask is a view of it."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._cache: dict[tuple[int | None, torch.dtype], Tensor] = {}

    def get(self, window: int | None, like: Tensor) -> Tensor:
        if (key := (window, like.dtype)) not in self._cache:
            with torch.no_grad():
                blocked = like.new_full((self._size, self._size), -torch.inf)
                mask = blocked.triu(1)
                self._cache[key] = mask if window is None else mask + blocked.tril_(-window)
        return self._cache[key]


class Segments:
    """Computes attention for consecutive segments of a row.

    Its methods take the queries of these segments alone, but the keys and values of the whole row.
    """

    def __init__(self, segments: list[Segment], device: torch.device, masks: _CausalMasks) -> None:
        self.query_lengths = [length for length, _ in segments]
        self._key_lengths = [len(path) for _, path in segments]
        self._paths = torch.as_tensor(np.concatenate([path for _, path in segments]), device=device)
        self._masks = masks

    def run_recurrent(self, mixer: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        """Runs a recurrent layer over each whole path, and keeps the outputs of its segment."""
        paths = hidden.index_select(1, self._paths).split(self._key_lengths, dim=1)
        ends = zip(paths, self.query_lengths, strict=True)
        return torch.cat([mixer(path)[:, -length:] for path, length in ends], dim=1)

    def masked_attention(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        """Attends one segment at a time, on any device."""
        key, value = self._gather(key, value)
        mask = self._masks.get(window, query)
        if query.is_cuda:  # its fp32 kernel has no grouped heads, and the math one is quadratic
            key, value = _repeat_heads(query, key, value)
        queries = query.transpose(0, 1)[None].split(self.query_lengths, dim=2)
        keys = key.transpose(0, 1)[None].split(self._key_lengths, dim=2)
        values = value.transpose(0, 1)[None].split(self._key_lengths, dim=2)
        outputs = []
        for q, k, v in zip(queries, keys, values, strict=True):
            # The queries are the path's last tokens; `is_causal` would take them for its first.
            segment_mask = mask[k.shape[2] - q.shape[2] : k.shape[2], : k.shape[2]]
            if segment_mask.is_cuda:  # CUDA kernels need it aligned
                segment_mask = segment_mask.clone()
            output = scaled_dot_product_attention(
                q, k, v, segment_mask, scale=scale, enable_gqa=True
            )
            outputs.append(output[0].transpose(0, 1))
        return torch.cat(outputs)

    def flash_attention(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        """Attends all segments in one call of flash attention."""
        key, value = self._gather(key, value)
        grouped: dict[str, Any] = {"enable_gqa": True} if _VARLEN_HAS_GQA else {}
        if not grouped:
            key, value = _repeat_heads(query, key, value)
        query_bounds, key_bounds = self._boundaries
        # Flash attention aligns its causal mask and its window bottom-right, as we need.
        output = varlen_attn(
            query.contiguous(),
            key,
            value,
            query_bounds,
            key_bounds,
            max(self.query_lengths),
            max(self._key_lengths),
            scale=scale,
            window_size=(-1 if window is None else window - 1, 0),
            **grouped,
        )
        assert isinstance(output, Tensor)
        return output

    def _gather(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        # One gather for all segments: backward then costs one scatter, not one for each.
        return key.index_select(0, self._paths), value.index_select(0, self._paths)

    @cached_property
    def _boundaries(self) -> list[Tensor]:
        """The cumulative lengths of the queries and of the keys: flash attention's `cu_seqlens`."""
        return [
            torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32, device=self._paths.device)
            for lengths in (self.query_lengths, self._key_lengths)
        ]


def _has_flash(device: torch.device, dtype: torch.dtype) -> bool:
    return (device.type, dtype) in flash_enabled


def _repeat_heads(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Repeats the key and value heads to match the query heads, for kernels without GQA."""
    times = query.shape[1] // key.shape[1]
    return key.repeat_interleave(times, dim=1), value.repeat_interleave(times, dim=1)

"""Attention over a flat row: each segment sees its own path, with no mask over the whole row."""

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

from xdapo.model.backbone import Attention, run_backbone
from xdapo.model.layout import Layout, Places

KEYS_PER_TOKEN = 2  # how many key rows attention may gather at once, for each token of a pack
_MAX_FLASH_HEAD_SIZE = 256
_VARLEN_GROUPS_HEADS = "enable_gqa" in inspect.signature(varlen_attn).parameters

# Where flash attention has passed its check. Like torch's choice of a version, it is process-wide.
flash_enabled: set[tuple[str, torch.dtype]] = set()


def run_packed(model: Any, layout: Layout, attention: Attention | None = None) -> Tensor:
    """Returns the last hidden states of a layout's row."""
    ids = torch.as_tensor(layout.ids, dtype=torch.long, device=model.device)
    positions = torch.as_tensor(layout.positions, device=model.device)
    return run_backbone(model, ids, positions, attention or PackedAttention(layout, model.device))


class PackedAttention:
    """Gathers each segment's keys, a slice of the segments at a time.

    A shared prompt is gathered once for each response, which could outgrow the row many times over.
    So a slice holds at most `KEYS_PER_TOKEN` keys for each of `pack_tokens`, or of the row's own.
    """

    def __init__(self, layout: Layout, device: torch.device, pack_tokens: int = 0) -> None:
        limit = KEYS_PER_TOKEN * max(pack_tokens, len(layout.ids))
        masks = _Masks(max(len(path) for _, path in layout.segments))
        self.slices = [Segments(part, device, masks) for part in _slice(layout.segments, limit)]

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
        pairs = zip(self.slices, queries, strict=True)
        return torch.cat([_recomputed(attend, *pair, key, value, scale, window) for pair in pairs])

    def recur(self, layer: int, mixer: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        """Runs a recurrent layer along each path. `hidden` is [1, tokens, hidden size]."""
        if len(self.slices) == 1:
            return self.slices[0].recur(mixer, hidden)
        return torch.cat([_recomputed(part.recur, mixer, hidden) for part in self.slices], dim=1)


def _slice(segments: list[tuple[int, Places]], limit: int) -> Iterator[list[tuple[int, Places]]]:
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


class _Masks:
    """The additive mask of the longest path, for each window. Every segment's is a view of it."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._made: dict[tuple[int | None, torch.dtype], Tensor] = {}

    def get(self, window: int | None, like: Tensor) -> Tensor:
        if (key := (window, like.dtype)) not in self._made:
            with torch.no_grad():
                blocked = like.new_full((self._size, self._size), -torch.inf)
                mask = blocked.triu(1)
                self._made[key] = mask if window is None else mask + blocked.tril_(-window)
        return self._made[key]


class Segments:
    """Consecutive segments of a row. Their methods take their own queries, and the row's keys."""

    def __init__(
        self, segments: list[tuple[int, Places]], device: torch.device, masks: _Masks
    ) -> None:
        self.query_lengths = [length for length, _ in segments]
        self._key_lengths = [len(path) for _, path in segments]
        self._paths = torch.as_tensor(np.concatenate([path for _, path in segments]), device=device)
        self._masks = masks

    def recur(self, mixer: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        paths = hidden.index_select(1, self._paths).split(self._key_lengths, dim=1)
        ends = zip(paths, self.query_lengths, strict=True)
        return torch.cat([mixer(path)[:, -length:] for path, length in ends], dim=1)

    def masked_attention(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        """Attends one segment at a time, on any device."""
        key, value = self._gather(key, value)
        mask = self._masks.get(window, query)
        if query.is_cuda:  # its fp32 kernel has no grouped heads, and the fallback is quadratic
            key, value = _repeat_heads(query, key, value)
        queries = query.transpose(0, 1)[None].split(self.query_lengths, dim=2)
        keys = key.transpose(0, 1)[None].split(self._key_lengths, dim=2)
        values = value.transpose(0, 1)[None].split(self._key_lengths, dim=2)
        outputs = []
        for q, k, v in zip(queries, keys, values, strict=True):
            # The queries are the path's last tokens; `is_causal` would take them for its first.
            own = mask[k.shape[2] - q.shape[2] : k.shape[2], : k.shape[2]]
            own = own.clone() if own.is_cuda else own  # CUDA kernels need it aligned
            output = scaled_dot_product_attention(q, k, v, own, scale=scale, enable_gqa=True)
            outputs.append(output[0].transpose(0, 1))
        return torch.cat(outputs)

    def flash_attention(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        """Attends all segments in one call of flash attention."""
        key, value = self._gather(key, value)
        grouped: dict[str, Any] = {"enable_gqa": True} if _VARLEN_GROUPS_HEADS else {}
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
        return [
            torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32, device=self._paths.device)
            for lengths in (self.query_lengths, self._key_lengths)
        ]


def _has_flash(device: torch.device, dtype: torch.dtype) -> bool:
    return (device.type, dtype) in flash_enabled


def _repeat_heads(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    times = query.shape[1] // key.shape[1]
    return key.repeat_interleave(times, dim=1), value.repeat_interleave(times, dim=1)

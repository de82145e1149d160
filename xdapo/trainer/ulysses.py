"""Ulysses sequence parallelism: a rank holds a slice of the row, but attends with whole heads."""

import math
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from xdapo.model.attention import PackedAttention
from xdapo.model.backbone import run_backbone
from xdapo.model.layout import Layout


class RowSlice:
    """This rank's tokens of a row. The row is padded so that all slices are equally long."""

    def __init__(self, layout: Layout, team: Any, device: torch.device, pack_tokens: int) -> None:
        self._layout = layout
        self._team = team
        self._device = device
        self._packed = PackedAttention(layout, device, pack_tokens)
        self._padding = -len(layout.ids) % team.size()
        length = (len(layout.ids) + self._padding) // team.size()
        self.start, self.stop = length * team.rank(), length * (team.rank() + 1)

    def own(self, values: NDArray[Any]) -> NDArray[Any]:
        return values[np.arange(self.start, self.stop).clip(max=len(values) - 1)]

    def hidden_states(self, model: Any) -> Tensor:
        ids, positions = (
            torch.tensor(self.own(values)) for values in (self._layout.ids, self._layout.positions)
        )
        ids, positions = ids.to(self._device, torch.long), positions.to(self._device)
        return run_backbone(model, ids, positions, self._attend)

    def join(self, values: Tensor, own: Tensor) -> Tensor:
        """The whole team's values, of which ours are where `own` is true and keep a gradient."""
        ours = values.new_zeros(len(own)).masked_scatter(own, values)
        everyones = ours.detach().clone()
        dist.all_reduce(everyones, group=self._team)
        return torch.where(own, ours, everyones)

    def _attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
    ) -> Tensor:
        size = self._team.size()
        if (times := size // math.gcd(key.shape[1], size)) > 1:  # each rank needs whole key heads
            key, value = key.repeat_interleave(times, dim=1), value.repeat_interleave(times, dim=1)
        query, key, value = map(self._own_heads, (query, key, value))
        output = pad(self._packed(layer, query, key, value, scale, window), self._row_padding)
        by_rank = _Exchange.apply(output.unflatten(0, (size, -1)), self._team)
        return by_rank.transpose(0, 1).flatten(1, 2)

    @property
    def _row_padding(self) -> tuple[int, ...]:
        return 0, 0, 0, 0, 0, self._padding

    def _own_heads(self, tensor: Tensor) -> Tensor:
        """[our tokens, all heads, head size] to [all tokens, our heads, head size]."""
        by_rank = tensor.unflatten(1, (self._team.size(), -1)).transpose(0, 1)
        return _Exchange.apply(by_rank, self._team).flatten(0, 1)[: len(self._layout.ids)]


class _Exchange(torch.autograd.Function):
    """Sends row i to rank i. It is its own transpose."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, team: Any) -> Tensor:
        ctx.team = team
        sent = tensor.contiguous()
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=team)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Exchange.apply(gradient, ctx.team), None

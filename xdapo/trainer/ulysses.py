"""Ulysses sequence parallelism: each rank of a group holds a slice of a pack's row.

For attention the ranks trade tokens for heads, so that each sees the whole row with a few heads.
"""

import math
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.functional import pad
from transformers import PreTrainedModel

from xdapo.model.attention import PackedAttention
from xdapo.model.backbone import run_backbone
from xdapo.model.layout import Layout


class SequenceShard:
    """Runs this rank's slice of a row, from `start` to `stop`.

    The row is padded so that the slices of all ranks in the group are equally long.
    """

    def __init__(
        self, layout: Layout, group: ProcessGroup, device: torch.device, pack_tokens: int
    ) -> None:
        self._layout = layout
        self._group = group
        self._device = device
        self._attention = PackedAttention(layout, device, pack_tokens)
        self._padding = -len(layout.ids) % group.size()
        length = (len(layout.ids) + self._padding) // group.size()
        self.start, self.stop = length * group.rank(), length * (group.rank() + 1)

    def local(self, values: NDArray[Any]) -> NDArray[Any]:
        """Returns this rank's slice of per-token values. Padding repeats the last of them."""
        return values[np.arange(self.start, self.stop).clip(max=len(values) - 1)]

    def run_backbone(self, model: PreTrainedModel) -> Tensor:
        """Returns the last hidden states of this rank's tokens: [local tokens, hidden size]."""
        ids = torch.tensor(self.local(self._layout.ids)).to(self._device, torch.long)
        positions = torch.tensor(self.local(self._layout.positions)).to(self._device)
        return run_backbone(model, ids, positions, self._attend)

    def gather(self, values: Tensor, is_local: Tensor) -> Tensor:
        """Returns the values of the whole group, with this rank's where `is_local` is true.

        Only those keep a gradient, so that the group counts each token's gradient once.
        """
        local = values.new_zeros(len(is_local)).masked_scatter(is_local, values)
        summed = local.detach().clone()
        dist.all_reduce(summed, group=self._group)
        return torch.where(is_local, local, summed)

    def _attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
    ) -> Tensor:
        """Returns attention's output for this rank's tokens: [local tokens, heads, head size]."""
        size = self._group.size()
        repeats = size // math.gcd(key.shape[1], size)
        if repeats > 1:  # each rank needs whole key heads
            key = key.repeat_interleave(repeats, dim=1)
            value = value.repeat_interleave(repeats, dim=1)
        query, key, value = map(self._trade_tokens_for_heads, (query, key, value))
        output = self._attention(layer, query, key, value, scale, window)
        output = pad(output, (0, 0, 0, 0, 0, self._padding))
        by_rank = _AllToAll.apply(output.unflatten(0, (size, -1)), self._group)
        return by_rank.transpose(0, 1).flatten(1, 2)

    def _trade_tokens_for_heads(self, tensor: Tensor) -> Tensor:
        """Turns [local tokens, all heads, head size] into [all tokens, local heads, head size]."""
        by_rank = tensor.unflatten(1, (self._group.size(), -1)).transpose(0, 1)
        return _AllToAll.apply(by_rank, self._group).flatten(0, 1)[: len(self._layout.ids)]


class _AllToAll(torch.autograd.Function):
    """Sends `tensor[i]` to rank i of a group. Its backward is the same exchange."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        sent = tensor.contiguous()
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradient, ctx.group), None

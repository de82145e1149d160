"""The memory of the embedded engine's keys and values: one pool of pages for all rows."""

import math

import psutil
import torch
from torch import Tensor
from transformers import PreTrainedModel

from xdapo.engine.embedded.pages import Indices, PageTable
from xdapo.errors import RunError
from xdapo.model.backbone import UnsupportedModelError, key_shape

_COPY_BYTES = 2**27  # bounds the temporary tensor of a copy of pages


class KVCache:
    """Holds all layers' keys and values in pages, and the `PageTable` that says whose they are.

    It takes `memory_fraction` of the free memory, or less if `max_rows` could never fill that.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        max_rows: int,
        max_length: int,
        memory_fraction: float,
        page_size: int,
    ) -> None:
        config = model.config.get_text_config()
        layers, page_shape = config.num_hidden_layers, (page_size, *key_shape(config))
        self._page_bytes = layers * 2 * math.prod(page_shape) * model.dtype.itemsize
        row_pages = -(-max_length // page_size)
        # One page is the null page, which no row can use.
        affordable = int(memory_fraction * _free_bytes(model.device) // self._page_bytes) - 1
        if affordable < row_pages:
            raise RunError(
                f"one request's KV cache ({row_pages * self._page_bytes / 1e9:.2g} GB) does not "
                "fit in engine.memory_fraction of the free memory"
            )
        self.table = PageTable(min(affordable, max_rows * row_pages), page_size, max_length)
        # Uninitialised: attention reads only the slots that were written.
        self.tensor = torch.empty(
            (layers, 2, 1 + self.table.total, *page_shape), dtype=model.dtype, device=model.device
        )
        # Each layer's keys and values, both [pages, page size, key heads, head size].
        self.layers = [(layer[0], layer[1]) for layer in self.tensor]

    def write(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> None:
        """Stores a token's key and value in each slot. Slot s is in page `s // page_size`."""
        for cache, new in zip(self.layers[layer], (key, value), strict=True):
            if new.shape[1:] != cache.shape[2:]:
                raise UnsupportedModelError("its keys and values do not all have one shape")
            cache.flatten(0, 1)[slots] = new

    def copy_pages(self, sources: Indices, targets: Indices) -> None:
        """Copies pages in every layer. No page may be both a source and a target."""
        count = max(_COPY_BYTES // self._page_bytes, 1)
        for start in range(0, len(sources), count):
            source, target = (
                torch.as_tensor(pages[start : start + count], device=self.tensor.device)
                for pages in (sources, targets)
            )
            self.tensor.index_copy_(2, target, self.tensor.index_select(2, source))


def _free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return int(psutil.virtual_memory().available)
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]

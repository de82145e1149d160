"""The batch sizes for which vLLM is told to capture CUDA graphs."""

from itertools import pairwise

import pytest

from xdapo.engine.vllm.backend import graph_sizes


@pytest.mark.parametrize("max_requests", [513, 1000, 2048, 2049, 131_072])
def test_few_graphs_cover_every_batch_with_little_padding(max_requests):
    sizes = graph_sizes(max_requests)
    assert (sizes[0], sizes[-1]) == (1, max_requests)
    assert len(sizes) <= 115
    assert all(0 < larger - size <= max(8, size / 8) for size, larger in pairwise(sizes))

"""What vLLM is told: the batch sizes of its CUDA graphs, and whether to read weight files."""

from itertools import pairwise

import pytest
import torch

from xdapo import config as c
from xdapo.engine.backend import EngineSetup
from xdapo.engine.vllm.backend import engine_arguments, graph_sizes
from xdapo.model.source import find_model

DRAFT = {"speculative_config": {"model": "draft", "num_speculative_tokens": 2}}
THREADS = {"model_loader_extra_config": {"enable_multithread_load": True}}


@pytest.mark.parametrize("max_requests", [513, 1000, 2048, 2049, 131_072])
def test_few_graphs_cover_every_batch_with_little_padding(max_requests):
    sizes = graph_sizes(max_requests)
    assert (sizes[0], sizes[-1]) == (1, max_requests)
    assert len(sizes) <= 115
    assert all(0 < larger - size <= max(8, size / 8) for size, larger in pairwise(sizes))


@pytest.mark.parametrize(
    ("quantization", "args", "load_format"),
    [
        (None, {}, "dummy"),
        ("fp8", {}, "dummy"),
        (None, {"load_format": "safetensors"}, "safetensors"),
        (None, DRAFT, None),
        (None, THREADS, None),
        ("int8", DRAFT, "dummy"),
    ],
)
def test_weight_files_are_read_only_if_an_argument_needs_them(
    quantization, args, load_format, model_dir
):
    model, config = c.Model(path=model_dir), c.VLLM(quantization=quantization, args=args)
    setup = EngineSetup(model, config, torch.bfloat16, True, False, 64, has_temperature=False)
    assert engine_arguments(setup, find_model(model)).get("load_format") == load_format

"""Rollouts from int8 weights on the embedded engine. test_vllm.py has vLLM's."""

import numpy as np
import pytest
import torch
from generation import TOKENIZER, gaps, mixed_requests, run
from project import lines, train
from tiny import make_model

from xdapo import config as c
from xdapo.engine.embedded.backend import EmbeddedBackend
from xdapo.engine.int8 import Int8Linear
from xdapo.model.checksum import checksum


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("rows", [1, 40])
def test_a_layer_multiplies_whole_numbers_with_a_scale_for_each_token_and_output(rows, device):
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(64, 24).requires_grad_(False), torch.randn(1, rows, 64)
    layer.weight[3], x[0, -1, :5] = 0, 30

    def rounded(values):
        scales = values.abs().amax(-1, keepdim=True).clamp(min=1e-20) / 127
        return (values / scales).round().double() * scales

    expected = rounded(x) @ rounded(layer.weight).T + layer.bias
    assert (layer(x) - expected).abs().max() > 1e-2
    ours = Int8Linear(layer.to(device))(x.to(device)).cpu()
    assert (ours - expected).abs().max() < 1e-4


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3_5_recurrent"])
def test_every_load_is_quantized_afresh(name):
    engine = EmbeddedBackend(
        make_model(name), c.Embedded(quantization="int8"), 128, TOKENIZER.decode
    )
    for seed in (1, 2):
        weights = dict((model := make_model(name, seed)).named_parameters())
        held = engine.load(lambda *_, sent=weights: iter(sent.items()))
        assert held == [{key: checksum(weight) for key, weight in weights.items()}]
        jobs = run(engine.scheduler, mixed_requests()[:8])
        new, old = (np.abs(gaps(m, jobs)).mean() for m in (model, make_model(name, seed - 1)))
        assert 1e-3 < new < 0.1 < 0.5 < old


def test_the_int8_copy_has_a_head_of_its_own_if_the_stored_one_is_not_tied_after_all(project):
    options = ["steps=1", "evaluator=none", "filter=none", "engine.quantization=int8"]
    assert train(*options, "model.config_overrides.tie_word_embeddings=true") == 0
    assert lines("metrics.jsonl")[0]["mismatch/abs_mean"] < 0.05


def test_a_run_keeps_its_int8_copy_up_to_date_and_a_resume_must_keep_it(project, capsys):
    options = ["schedule=synchronous", "trainer.lr=0.03", "evaluator=none", "filter=none"]
    assert train(*options, "engine.quantization=int8") == 0
    rows = lines("metrics.jsonl")
    assert all(1e-4 < row["mismatch/abs_mean"] < 0.05 for row in rows)
    assert rows[0]["train/max_log_ratio"] > 0.5  # so a stale copy would show
    assert train(*options, "steps=4") == 2
    assert "(engine.quantization)" in capsys.readouterr().err

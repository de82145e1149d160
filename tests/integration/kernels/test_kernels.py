"""The fused kernels against plain references: on a GPU if there is one, and else on the CPU.

There, Triton interprets its kernels and torch.compile generates and runs C++.
"""

import pytest
import reference
import torch
from experts import add_routes, with_shifted_routers
from tiny import make_model
from torch._inductor import metrics as inductor
from training import batch, expected_gradient, experiment, train

from xdapo import config as c
from xdapo.kernels.catalog import FUSED, Shapes
from xdapo.kernels.cuda import layers
from xdapo.kernels.selection import check_kernel

pytestmark = pytest.mark.kernels

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SETTINGS = c.Model(kernels="fused")
DENSE = {"rms_norm", "rotary", "swiglu", "head"}
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])


def test_a_region_runs_generated_code_and_compiles_once_for_all_token_counts():
    def run(tokens):
        gate, up = (torch.randn(tokens, 21, device=DEVICE, requires_grad=True) for _ in range(2))
        ours, plain = layers.swiglu(gate, up), gate * gate.sigmoid() * up
        assert torch.allclose(ours, plain, atol=1e-5)
        d_ours, d_plain = (torch.autograd.grad(y.square().sum(), (gate, up)) for y in (ours, plain))
        assert all(torch.allclose(*pair, atol=1e-4) for pair in zip(d_ours, d_plain, strict=True))

    graphs = torch._dynamo.utils.counters["stats"]
    before, kernels = graphs["unique_graphs"], inductor.generated_kernel_count
    for tokens in (40, 0, 1, 2, 21, 333):
        run(tokens)
    assert graphs["unique_graphs"] == before + 2  # forward and backward
    assert inductor.generated_kernel_count > kernels


@DTYPES
@pytest.mark.parametrize("name", FUSED)
def test_each_kernel_passes_its_start_up_check(name, dtype):
    check = check_kernel(name, Shapes.of(make_model("qwen3_moe").config), DEVICE, dtype)
    assert check.ok, check.detail


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("llama", DENSE),
        ("qwen2", DENSE),
        ("mistral_sliding", DENSE),
        ("qwen3_mixed_sliding", DENSE),
        ("qwen3_moe", DENSE - {"swiglu"} | {"experts"}),
        ("mixtral", DENSE - {"swiglu"} | {"experts"}),
        ("glm4_moe", DENSE - {"rotary"} | {"experts"}),
        ("qwen3_5_recurrent", {"swiglu", "head"}),
    ],
)
def test_the_fused_gradient_is_the_references(name, kernels):
    model = make_model(name).to(DEVICE)
    groups = batch(model)
    config = experiment(c.PolicyLoss(chunk_tokens=50, entropy_coef=0.1), pack_tokens=120)
    worker, metrics, [(_, gradient)] = train(model, config, groups, model_config=SETTINGS)
    assert worker.policy.kernels.names - {"cpu_layers"} == kernels
    expected, loss = expected_gradient(model, config, groups)
    assert reference.relative_error(gradient, expected) < 2e-5
    assert metrics["train/loss"] == pytest.approx(loss, abs=1e-4)


def test_fused_bf16_is_as_close_to_the_reference_as_plain_bf16():
    model = make_model("qwen3_mixed_sliding").bfloat16().float().to(DEVICE)
    groups, errors = batch(model), {}
    expected, _ = expected_gradient(model, experiment(), groups)
    for mode in ("fused", "plain"):
        options = {"dtype": torch.bfloat16, "model_config": c.Model(kernels=mode)}
        worker, _, [(_, gradient)] = train(model, experiment(), groups, **options)
        assert worker.policy.kernels.fuses == (mode == "fused")
        errors[mode] = reference.relative_error(gradient, expected)
    assert errors["fused"] < 1.5 * errors["plain"] < 0.2


def test_routing_replay_steers_the_fused_experts():
    model = make_model("qwen3_moe")
    groups, shifted = batch(model), with_shifted_routers(model)
    add_routes(groups, shifted)
    config = experiment(routing_replay=True, pack_tokens=120)
    worker, _, [(_, gradient)] = train(model.to(DEVICE), config, groups, model_config=SETTINGS)
    assert "experts" in worker.policy.kernels.names
    expected, _ = expected_gradient(shifted, config, groups)
    assert reference.relative_error(gradient.cpu(), expected) < 2e-5


def test_a_fused_module_that_differs_from_the_models_own_is_dropped(monkeypatch, caplog):
    from xdapo.kernels.cuda import modules

    monkeypatch.setitem(modules._WINDOWS, "MistralAttention", lambda module: 3)
    model = make_model("mistral_sliding").to(DEVICE)
    groups, config = batch(model), experiment(checkpointed_layers=0)
    worker, _, [(_, gradient)] = train(model, config, groups, model_config=SETTINGS)
    assert worker.policy.packs_sequences and not worker.policy.kernels.fuses
    assert "without fused kernels" in caplog.text and "checkpointing every layer" in caplog.text
    assert reference.relative_error(gradient, expected_gradient(model, config, groups)[0]) < 2e-5


def test_a_kernel_with_a_wrong_gradient_alone_gives_way(monkeypatch, caplog, fresh_checks):
    backward = layers._swiglu_backward
    monkeypatch.setattr(layers, "_swiglu_backward", lambda *given: backward(*given)[::-1])
    model = make_model().to(DEVICE)
    groups, config = batch(model), experiment()
    worker, _, [(_, gradient)] = train(model, config, groups, model_config=SETTINGS)
    assert worker.policy.kernels.names - {"cpu_layers"} == DENSE - {"swiglu"}
    assert "the swiglu kernel failed its check" in caplog.text
    assert reference.relative_error(gradient, expected_gradient(model, config, groups)[0]) < 2e-5

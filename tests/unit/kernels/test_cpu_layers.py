"""The trainer's and the engine's layers for a CPU, against those of torch and transformers."""

import copy

import peft
import pytest
import torch
from tiny import ALL, FAST, ids, make_model

from xdapo import config as c
from xdapo.engine.embedded.model_runner import PagedRunner
from xdapo.engine.int8 import quantize_layers
from xdapo.kernels import selection
from xdapo.kernels.cpu import linear as cpu_linear
from xdapo.kernels.cpu.generation import cpu_generation_forwards
from xdapo.kernels.cpu.training import cpu_training_forwards
from xdapo.kernels.forwards import patch_forwards
from xdapo.kernels.selection import Check
from xdapo.model.backbone import decoder_layers
from xdapo.trainer.parallel_dims import ParallelDims
from xdapo.trainer.worker import TrainWorker


@pytest.fixture
def maker(request, tmp_path, monkeypatch):
    """Of the CPU, which decides what multiplies."""
    monkeypatch.setattr(cpu_linear, "_CPU_INFO", tmp_path / "cpuinfo")
    if request.param:
        (tmp_path / "cpuinfo").write_text(f"processor\t: 0\nvendor_id\t: {request.param}\n")
    cpu_linear._mkl_is_fast.cache_clear()
    yield request.param
    cpu_linear._mkl_is_fast.cache_clear()


on_either_cpu = pytest.mark.parametrize("maker", ["AuthenticAMD", "GenuineIntel"], indirect=True)


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs MKL")
@pytest.mark.parametrize("maker", ["AuthenticAMD", "GenuineIntel", None], indirect=True)
def test_only_intels_cpus_leave_the_trainers_products_to_mkl(maker):
    with torch.profiler.profile() as profile:
        cpu_linear.fast_linear(torch.ones(3, 4), torch.ones(5, 4))
    assert any("mkldnn" in event.name for event in profile.events()) == (maker != "GenuineIntel")


@on_either_cpu
@pytest.mark.parametrize("shape", [(7,), (1, 7), (2, 3), (0,), ()])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_linear_layers_have_the_values_and_gradients_of_torchs(shape, is_frozen, maker):
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(6, 5), torch.randn(*shape, 12, requires_grad=True)
    layer.weight.requires_grad_(not is_frozen)
    inputs, results = [t for t in (x, *layer.parameters()) if t.requires_grad], []
    for forwards in (cpu_training_forwards(layer), {}):
        with patch_forwards(forwards):
            output = layer(x[..., ::2]).mul_(3)  # as models do: a strided input, a change in place
        results.append([output, *torch.autograd.grad(output.sin().sum(), inputs)])
    torch.testing.assert_close(*results)
    assert "forward" not in vars(layer)


def gradients_and_kept(model, forwards):
    """The second is how many values backward needs, weights aside."""
    kept, weights = {}, {p.untyped_storage().data_ptr() for p in model.parameters()}

    def keep(tensor):
        if (place := tensor.untyped_storage().data_ptr()) not in weights:
            kept[place] = tensor.numel()
        return tensor

    with patch_forwards(forwards):
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            logits = model(torch.arange(20)[None] % 7, use_cache=False).logits
        trained = [p for p in model.parameters() if p.requires_grad]
        return [logits, *torch.autograd.grad(logits.sin().mean(), trained)], sum(kept.values())


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *((name, {}) for name in ALL),
        ("llama", {"mlp_bias": True, "pad_token_id": None}),
        ("llama", {"hidden_act": "gelu"}),
    ],
)
@on_either_cpu
@pytest.mark.parametrize("frozen", ["nothing", "down_proj", "embed_tokens", "norm"])
def test_lean_layers_have_the_models_own_values_and_gradients(name, changes, frozen, maker):
    model = make_model(name, **changes)
    for path, weight in model.named_parameters():
        weight.requires_grad_(frozen not in path)
        if weight.dim() == 1:  # biases and norms start at 0 and 1, which would hide a lost one
            weight.data.add_(0.3 * torch.randn_like(weight))
    ours, own = (gradients_and_kept(model, f)[0] for f in (cpu_training_forwards(model), {}))
    torch.testing.assert_close(ours, own, rtol=1e-4, atol=1e-4)


def test_a_norm_in_bf16_rounds_as_the_models_own():
    model = make_model("llama").bfloat16()
    norm, x = model.model.norm, torch.randn(9, model.config.hidden_size).bfloat16()
    assert torch.equal(cpu_training_forwards(model)[norm](x), norm(x))


@pytest.mark.parametrize(("name", "is_tied"), [("llama", True), ("qwen2", False)])
def test_only_a_tied_embedding_adds_to_the_heads_gradient(name, is_tied):
    model = make_model(name)
    assert (model.get_input_embeddings() in cpu_training_forwards(model)) == is_tied


@pytest.mark.parametrize("name", ["llama", "mistral_sliding", "qwen2", "qwen3"])
def test_lean_layers_keep_two_wide_tensors_and_two_norms_fewer_in_each_layer(name):
    model = make_model(name)
    ours, own = (gradients_and_kept(model, f)[1] for f in (cpu_training_forwards(model), {}))
    config = model.config
    spared = 2 * (config.intermediate_size + config.hidden_size) * config.num_hidden_layers
    assert own - ours >= 20 * spared


@pytest.mark.parametrize(("device", "is_lean"), [("cpu", True), ("cuda", False)])
def test_weights_offloaded_from_a_gpu_get_no_cpu_layers(device, is_lean, monkeypatch):
    monkeypatch.setattr(selection, "check_kernel", lambda name, *_: Check(name, True, ""))
    model = make_model("llama")
    worker = TrainWorker(model, c.Trainer(), c.PolicyLoss(), torch.float32)
    worker.policy.probe = lambda _: None
    worker._dims = ParallelDims(torch.device(device))
    worker._choose_kernels(c.Model())
    assert ("cpu_layers" in worker.policy.kernels.names) == is_lean


def fused_layers(model):
    forwards = cpu_generation_forwards(model)
    return [layer in forwards for layer in decoder_layers(model)]


@pytest.mark.parametrize(
    ("name", "changes", "is_fused"),
    [
        *((name, {}, name != "glm4_moe") for name in FAST),
        ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1}, True),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}, True),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}, True),
        ("llama", {"hidden_act": "gelu"}, False),
    ],
)
@torch.inference_mode()
def test_the_engines_layers_have_the_models_own_logits(name, changes, is_fused):
    model = make_model(name, **changes)
    for weight in model.parameters():
        if weight.dim() == 1:
            weight.add_(0.3 * torch.randn_like(weight))
    assert fused_layers(model) == [is_fused] * 2
    tokens = torch.randint(100, (3, 12))
    own = copy.deepcopy(model)(tokens, use_cache=False).logits[:, -2:]
    runner = PagedRunner(model, 3, 12, 0.5)
    unfused = []
    model.model.layers[0].mlp.register_forward_hook(lambda *_: unfused.append(1))
    prefilled = runner.prefill([ids(row[:-1].tolist()) for row in tokens])
    decoded = runner.decode([0, 1, 2], tokens[:, -1].tolist())
    torch.testing.assert_close(torch.stack([prefilled, decoded], 1), own, rtol=1e-4, atol=1e-4)
    assert len(unfused) == (0 if is_fused else 2)


def test_a_layer_with_an_adapter_or_in_fewer_bits_is_not_fused():
    adapted, quantized = make_model(), make_model()
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=".*1.mlp.up_proj"), adapted)
    quantize_layers(quantized)
    assert fused_layers(adapted) == [True, False]
    assert fused_layers(quantized) == fused_layers(make_model().bfloat16()) == [False, False]


def test_a_layer_with_code_of_its_own_is_not_fused():
    model = make_model()
    patched, namesake = decoder_layers(model)
    patched.forward = patched.forward
    namesake.__class__ = type(type(namesake).__name__, (type(namesake),), {})
    assert fused_layers(model) == [False, False]


def test_the_engine_packs_each_weight_once():
    model = make_model()
    assert set(cpu_generation_forwards(model)) == {*decoder_layers(model), model.lm_head}

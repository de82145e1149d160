"""The trainer's layers for a CPU, against those of torch and transformers."""

import pytest
import torch
from tiny import ALL, make_model

from xdapo import config as c
from xdapo.model import cpu_linear
from xdapo.train.cpu_layers import lean_forwards
from xdapo.train.ranks import Ranks
from xdapo.train.worker import TrainWorker


@pytest.mark.parametrize("shape", [(7,), (1, 7), (2, 3), (0,), ()])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_onednn_layers_have_the_values_and_gradients_of_torchs(shape, is_frozen):
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(6, 5), torch.randn(*shape, 12, requires_grad=True)
    layer.weight.requires_grad_(not is_frozen)
    inputs, results = [t for t in (x, *layer.parameters()) if t.requires_grad], []
    for forwards in (lean_forwards(layer), {}):
        with cpu_linear.using(forwards):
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

    with cpu_linear.using(forwards):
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
@pytest.mark.parametrize("frozen", ["nothing", "down_proj", "embed_tokens", "norm"])
def test_lean_layers_have_the_models_own_values_and_gradients(name, changes, frozen):
    model = make_model(name, **changes)
    for path, weight in model.named_parameters():
        weight.requires_grad_(frozen not in path)
        if weight.dim() == 1:  # biases and norms start at 0 and 1, which would hide a lost one
            weight.data.add_(0.3 * torch.randn_like(weight))
    ours, own = (gradients_and_kept(model, f)[0] for f in (lean_forwards(model), {}))
    torch.testing.assert_close(ours, own, rtol=1e-4, atol=1e-4)


def test_a_norm_in_bf16_rounds_as_the_models_own():
    model = make_model("llama").bfloat16()
    norm, x = model.model.norm, torch.randn(9, model.config.hidden_size).bfloat16()
    assert torch.equal(lean_forwards(model)[norm](x), norm(x))


@pytest.mark.parametrize(("name", "is_tied"), [("llama", True), ("qwen2", False)])
def test_only_a_tied_embedding_adds_to_the_heads_gradient(name, is_tied):
    model = make_model(name)
    assert (model.get_input_embeddings() in lean_forwards(model)) == is_tied


@pytest.mark.parametrize("name", ["llama", "mistral_sliding", "qwen2", "qwen3"])
def test_lean_layers_keep_two_wide_tensors_and_two_norms_fewer_in_each_layer(name):
    model = make_model(name)
    ours, own = (gradients_and_kept(model, f)[1] for f in (lean_forwards(model), {}))
    config = model.config
    spared = 2 * (config.intermediate_size + config.hidden_size) * config.num_hidden_layers
    assert own - ours >= 20 * spared


@pytest.mark.parametrize(("device", "is_lean"), [("cpu", True), ("cuda", False)])
def test_weights_offloaded_from_a_gpu_get_no_cpu_layers(device, is_lean):
    model = make_model("llama")
    worker = TrainWorker(model, c.Trainer(), c.PolicyLoss(), torch.float32)
    worker._ranks = Ranks(torch.device(device))
    worker._step = lambda *_: any("forward" in vars(module) for module in model.modules())
    assert worker.step([], 0.0) == is_lean

"""Weights that are read or written in parts, against what transformers reads and writes whole."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import ALL, MOE, UNEVEN, make_model, make_tokenizer, save_with_vision
from transformers import AutoModelForCausalLM

from xdapo import config as c
from xdapo.errors import InputError
from xdapo.model.source import find_model
from xdapo.model.weights import named_weights
from xdapo.trainer import export
from xdapo.trainer.parallel_dims import ParallelDims

CPU, META = torch.device("cpu"), torch.device("meta")


def saved(folder, name="llama", dtype=torch.float32, shard_size="1GB", **changes):
    make_model(name, **changes).to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    make_tokenizer().save_pretrained(folder)
    return folder


def source(folder, **settings):
    return find_model(c.Model(path=str(folder), **settings))


def edit_weights(folder, change):
    change(tensors := load_file(folder / "model.safetensors"))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def check_rows_are_those_of_from_pretrained(folder):
    stored = source(folder).stored_weights()
    whole = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for name, weight in named_weights(whole).items():
        assert stored.read(name).float().equal(weight), name
        for rank in range(3) if weight.dim() else ():
            rows = ParallelDims(CPU, rank, 3).rows(len(weight))
            assert stored.read(name, rows).float().equal(weight[rows]), name
    buffers = dict(source(folder).without_weights(META, torch.float32).named_buffers())
    for name, buffer in whole.named_buffers():
        assert name in stored or buffers[name].equal(buffer), name


@pytest.mark.parametrize("name", ALL | MOE | UNEVEN)
def test_any_ranks_rows_are_those_that_from_pretrained_loads(name, tmp_path):
    check_rows_are_those_of_from_pretrained(saved(tmp_path, name, torch.bfloat16, "20KB"))
    assert len(list(tmp_path.glob("*.safetensors"))) > 1


def test_expert_10_comes_after_expert_9(tmp_path):
    check_rows_are_those_of_from_pretrained(saved(tmp_path, "qwen3_moe", num_experts=12))


def test_a_text_model_is_read_from_inside_a_multimodal_one(tmp_path):
    check_rows_are_those_of_from_pretrained(save_with_vision(tmp_path))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: t.pop("model.norm.weight"), "lacks 1 weights, such as model.norm.weight"),
        (lambda t: t.update({"model.norm.weight": torch.ones(5)}), r"has the shape \(5,\)"),
        (lambda t: t.update({"lm_head.weight": torch.ones(288, 32)}), "but they differ"),
    ],
)
def test_files_that_do_not_fit_the_config_are_refused(change, cause, tmp_path):
    edit_weights(saved(tmp_path), change)
    with pytest.raises(InputError, match=cause):
        source(tmp_path).stored_weights().read("model.embed_tokens.weight")


def test_a_missing_expert_or_file_and_a_cut_file_are_refused(tmp_path):
    expert = "model.layers.1.mlp.experts.2.up_proj.weight"
    edit_weights(saved(tmp_path / "moe", "qwen3_moe"), lambda tensors: tensors.pop(expert))
    with pytest.raises(InputError, match=r"layers\.1\.mlp\.experts"):
        source(tmp_path / "moe").stored_weights()
    first = min(saved(tmp_path / "dense", shard_size="20KB").glob("*.safetensors"))
    first.write_bytes(first.read_bytes()[:-1])
    with pytest.raises(InputError, match=first.name):
        source(tmp_path / "dense").stored_weights()
    first.unlink()
    with pytest.raises(InputError, match=first.name):
        source(tmp_path / "dense").stored_weights()


def test_a_pickled_model_loads_only_whole(tmp_path):
    torch.save(load_file(saved(tmp_path) / "model.safetensors"), tmp_path / "pytorch_model.bin")
    assert source(tmp_path).stored_weights()
    (tmp_path / "model.safetensors").rename(tmp_path / "consolidated.safetensors")
    assert source(tmp_path).stored_weights() is None
    assert source(tmp_path).load_weights(CPU).lm_head.weight.equal(make_model().lm_head.weight)


@pytest.mark.parametrize("is_pickled", [False, True])
@pytest.mark.parametrize("shift", [0, 1])
def test_a_stored_head_is_untied_only_if_it_differs(shift, is_pickled, tmp_path):
    head = make_model().lm_head.weight.detach() + shift
    edit_weights(saved(tmp_path), lambda tensors: tensors.update({"lm_head.weight": head}))
    if is_pickled:
        torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
        (tmp_path / "model.safetensors").unlink()
    assert source(tmp_path).unties_head() == bool(shift)


def test_adapters_start_the_same_on_a_base_that_is_not_loaded(tmp_path):
    found = source(saved(tmp_path))
    loaded, unloaded = (
        found.load_for_training(device, torch.bfloat16, c.LoRA(), seed=3) for device in (CPU, META)
    )
    for ours, theirs in zip(unloaded.parameters(), loaded.parameters(), strict=True):
        assert ours.equal(theirs) if theirs.requires_grad else ours.is_meta


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["llama", "mixtral", "glm4_moe"])
def test_an_export_in_several_files_holds_what_save_pretrained_writes(
    name, dtype, tmp_path, monkeypatch
):
    monkeypatch.setattr(export, "FILE_BYTES", 20_000)
    model = source(saved(tmp_path / "base", name)).load_weights(CPU)
    (tmp_path / "out").mkdir()
    export.export_model(model, tmp_path / "out", ParallelDims(CPU), dtype)
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())["weight_map"]
    expected = load_file(tmp_path / "base/model.safetensors")
    assert index.keys() == expected.keys() and len(set(index.values())) > 1
    for key, tensor in expected.items():
        ours = load_file(tmp_path / "out" / index[key])[key]
        wanted = torch.float32 if key.endswith("correction_bias") else dtype  # a buffer stays
        assert ours.dtype == wanted and ours.equal(tensor.to(wanted))
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").dtype == dtype

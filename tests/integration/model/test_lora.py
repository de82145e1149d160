"""LoRA: its gradient, what it leaves alone, what engines get, and its exports."""

import os
from pathlib import Path

import peft
import pytest
import reference
import torch
from adapters import merged_by_peft
from project import lines, train, weights
from safetensors.torch import load_file
from tiny import make_model, save_model
from training import batch, experiment
from training import train as take_one_step
from transformers import AutoModelForCausalLM

from xdapo import config as c
from xdapo.cli import run_command
from xdapo.model.lora import adapted_layers, add_adapters


@pytest.mark.parametrize("name", ["llama", "qwen2", "glm4_moe", "qwen3_5_recurrent"])
def test_only_adapters_learn_with_the_base_as_reference_and_engines_get_them_merged(name):
    base, start = make_model(name), make_model(name)
    add_adapters(start, c.LoRA(rank=4, alpha=12), seed=0)
    groups, config = batch(base), experiment(c.PolicyLoss(kl_coef=0.3), updates=2, pack_tokens=64)
    worker, metrics, updates = take_one_step(start, config, groups, lr=0.01)
    reference.check_updates(start, groups, config, updates, metrics, frozen=base)
    assert (
        worker._reference is None and worker.policy.packs_sequences and metrics["train/kl"] > 1e-3
    )
    model = worker.policy.model
    frozen = [parameter for parameter in model.parameters() if not parameter.requires_grad]
    assert reference.flat(frozen).equal(reference.flat(base.parameters()))
    sent, expected = dict(worker.weights()), merged_by_peft(model).state_dict()
    assert sent.keys() >= dict(base.named_parameters()).keys()
    assert all(torch.allclose(tensor, expected[key], atol=1e-6) for key, tensor in sent.items())


def test_adapters_follow_the_seed_and_the_targets():
    def adapters(seed):
        add_adapters(model := make_model(), c.LoRA(targets=["q_proj", "up_proj"]), seed)
        torch.rand(seed)
        assert len(adapted_layers(model)) == 4
        return reference.flat(reference.trained(model))

    assert adapters(1).equal(adapters(1)) and not adapters(1).equal(adapters(2))


def test_an_adapter_export_is_the_merged_export_and_serves_as_a_model(project, capsys):
    options = ["schedule=synchronous", "filter=none", "model.lora.rank=4", "trainer.lr=0.03"]
    assert train(*options, "work_dir=merged") == 0
    assert train(*options, "model.lora.export=adapter") == 0
    assert all(
        "lora_" in n for n in load_file("merged/checkpoints/step-3/weights-00000.safetensors")
    )
    assert not Path("runs/tiny/hf/final/model.safetensors").exists()
    ours = peft.AutoPeftModelForCausalLM.from_pretrained("runs/tiny/hf/final").merge_and_unload()
    merged = AutoModelForCausalLM.from_pretrained("merged/hf/final")
    assert torch.allclose(*(reference.flat(m.parameters()) for m in (ours, merged)), atol=1e-5)
    assert (weights("merged/hf/final") - weights(os.environ["MODEL_PATH"])).abs().max() > 0.1

    adapter = "model.path=runs/tiny/hf/final"
    assert (
        run_command(
            ["eval", "tiny.py", adapter, "model.lora.export=adapter", "--samples", "again.jsonl"]
        )
        == 0
    )
    first, last, again = (
        [row["response"] for row in rows]
        for rows in (
            lines("samples/eval-*0.jsonl"),
            lines("samples/eval-*3.jsonl"),
            lines("again.jsonl", "."),
        )
    )
    assert again == last != first
    assert train(adapter, "work_dir=further", "steps=1") == 0


def test_a_checkpoints_adapters_keep_their_shape_and_a_new_base_is_told(project, capsys):
    options = ["evaluator=none", "model.lora.targets=q_proj,v_proj", "model.dtype=bfloat16"]
    assert train(*options, "steps=1") == 0
    assert AutoModelForCausalLM.from_pretrained("runs/tiny/hf/final").dtype == torch.float32
    fork = [*options, "checkpoint.start_from=runs/tiny/checkpoints/step-1", "work_dir=fork"]
    assert train(*fork, "model.lora.alpha=8") == 2
    assert "does not fit model.lora.alpha: 32.0 -> 8.0" in capsys.readouterr().err
    assert train(*fork, f"model.path={save_model('other')}", "steps=2") == 0
    assert "is the base under the adapters" in capsys.readouterr().err
    assert train(*options, "steps=2", "model.lora.export=adapter") == 0

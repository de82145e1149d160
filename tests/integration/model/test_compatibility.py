"""Exports under transformers 4.57: the keys that it reads, and the real library."""

import json
import os
import subprocess
import sys
from pathlib import Path

import in_transformers
import pytest
import torch
from in_transformers import behaviour
from tiny import CHAT_TEMPLATE, MIXED_LAYERS, make_model, make_tokenizer
from transformers import LlamaTokenizer

from xdapo import config as c
from xdapo.model.description import describe_model
from xdapo.model.source import find_model
from xdapo.trainer.offline_export import export_base

THETA = {"rope_theta": 1e6}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LINEAR = {"rope_type": "linear", "factor": 8.0}
FACTORS = {"short_factor": [1.0, 1.5, 2.0, 2.0], "long_factor": [2.0, 3.0, 4.0, 5.0]}
BY_LAYER = {"full_attention": THETA | LINEAR, "sliding_attention": {"rope_theta": 300.0}}
HALF = {"partial_rotary_factor": 0.5}
# By name: a model, its rope_parameters, its other settings, and what 4.57 needs in config.json.
CASES = {
    "theta": ("llama", THETA, {}, THETA),
    "yarn": ("qwen2", THETA | YARN, {}, THETA | {"rope_scaling": YARN}),
    "llama3": ("llama", THETA | LLAMA3, {}, THETA | {"rope_scaling": LLAMA3}),
    "experts": ("qwen3_moe", THETA, {}, THETA | {"num_experts": 4}),
    "partial": ("glm4_moe", THETA | HALF, {}, THETA | HALF),
    "neox": ("gpt_neox", THETA | HALF, {}, {"rotary_emb_base": 1e6, "rotary_pct": 0.5}),
    "longrope": (
        "phi3",
        THETA | FACTORS | {"rope_type": "longrope"},
        {"original_max_position_embeddings": 64},
        THETA | {"rope_scaling": FACTORS | {"type": "longrope"}},
    ),
    "by_layer": (
        "gemma3_text",
        BY_LAYER,
        {"layer_types": MIXED_LAYERS, "head_dim": 8, "sliding_window": 8},
        THETA | {"rope_scaling": LINEAR, "rope_local_base_freq": 300.0},
    ),
}


def tokenizer_with_bos():
    """Of a class that each version of transformers would build in its own way."""
    tokens = ["<eos>", "<s>", "<unk>", "▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    return LlamaTokenizer(
        vocab={token: index for index, token in enumerate(tokens)},
        merges=[],
        eos_token="<eos>",
        add_bos_token=True,
        chat_template=CHAT_TEMPLATE,
    )


def export(name, tmp_path):
    """Returns the folder of a model, and that of its export."""
    model, rope, settings, _ = CASES[name]
    base, out = tmp_path / "base" / name, tmp_path / name
    rope = json.loads(json.dumps(rope))  # transformers adds to it
    make_model(model, rope_parameters=rope, **settings).save_pretrained(base)
    tokenizer = tokenizer_with_bos() if name == "theta" else make_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<tool>"]})
    tokenizer.save_pretrained(base)
    out.mkdir()
    export_base(describe_model(find_model(c.Model(path=base)), [], torch.float32), None, 0, out)
    return base, out


def check_same(ours, expected):
    assert isinstance(ours, dict), ours
    assert torch.allclose(ours.pop("logits"), expected.pop("logits"), atol=1e-5)
    assert ours == expected


@pytest.mark.parametrize("name", CASES)
def test_an_export_has_the_older_keys_and_means_the_same_today(name, tmp_path):
    base, out = export(name, tmp_path)
    assert json.loads((out / "config.json").read_text()).items() >= CASES[name][-1].items()
    saved = json.loads((out / "tokenizer_config.json").read_text())
    assert saved["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert saved["additional_special_tokens"] == ["<tool>"] and "extra_special_tokens" not in saved
    check_same(behaviour(out), behaviour(base))


def test_an_override_of_an_exports_rope_reaches_the_older_keys(tmp_path):
    rope = {"rope_theta": 500.0, "factor": 2.0}
    model = c.Model(path=export("yarn", tmp_path)[1], config_overrides={"rope_parameters": rope})
    saved = json.loads(describe_model(find_model(model), [], torch.float32).files["config.json"])
    assert saved["rope_parameters"] == YARN | rope
    assert (saved["rope_theta"], saved["rope_scaling"]) == (500.0, YARN | {"factor": 2.0})


@pytest.mark.cluster
def test_transformers_4_57_gives_the_same_prompts_and_logits(tmp_path):
    if not (library := os.environ.get("XDAPO_TEST_TRANSFORMERS_4")):
        pytest.skip("needs transformers 4.57: launch/test_cluster.sh runs it")
    bases, exports = zip(*(export(name, tmp_path) for name in CASES), strict=True)
    command = [sys.executable, in_transformers.__file__, *exports]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": library}, check=True)
    version, results = torch.load(Path(tmp_path, "behaviour.pt"))
    assert version.startswith("4.57.")
    for base in bases:
        check_same(results[base.name], behaviour(base))

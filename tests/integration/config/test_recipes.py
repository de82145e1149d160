"""The shipped configs: their values, their small sizes end to end, and what cannot be combined."""

import json
import re
from functools import partial
from operator import attrgetter
from pathlib import Path

import pytest
from project import CONFIG, CONFIGS, lines, train
from tiny import save_model, save_with_vision
from transformers import AutoModelForCausalLM

from xdapo import config as c
from xdapo.cli import run_command
from xdapo.config.loading import load_config
from xdapo.config.paper import differences
from xdapo.model.source import ModelSource

RECIPES = ["dapo_math_async", "dapo_flashrl_32b_int8", "dapo_paper", "adaptive_qwen35"]
TABLE = {
    "model.path": (None, "Qwen/Qwen2.5-32B", "Qwen/Qwen2.5-32B", "Qwen/Qwen3.5-0.8B"),
    "sampler.prompts": (512, 128, 512, 4),
    "sampler.samples": (16, 16, 16, 4),
    "trainer.updates": (16, 4, 16, 1),
    "data.max_prompt_tokens": (2048, 2048, 2048, 512),
    "data.limit": (None, None, None, 1000),
    "sampler.max_tokens": (8192, 20480, 20480, 512),
    "sampler.top_p": (1, 1, 1, 0.95),
    "overlong": (*(c.Overlong(buffer_tokens=4096, filter=n == 1) for n in range(3)), None),
    "loss.clip_low": (0.2, 0.2, 0.2, 0.2),
    "loss.clip_high": (0.28, 0.28, 0.28, 0.2),
    "loss.dual_clip": (10, 10, None, None),
    "schedule": (
        c.Colocated(oversample=0.2, max_staleness=1, tail_batch=256),
        *[c.Synchronous()] * 3,
    ),
    "filter": (*[c.DynamicSampling(max_batches=30)] * 3, None),
    "engine.quantization": (None, "int8", None, None),
    "loss.tis_cap": (2, 8, None, None),
    "loss.kl_coef": (0, 0, 0, 0.1),
    "loss.entropy_coef": (0, 0, 0, 0.01),
    "trainer.lr": (1e-6, 1e-6, 1e-6, 1e-6),
    "trainer.warmup": (0, 0, 20, 0.03),
    "trainer.betas": ((0.9, 0.95), (0.9, 0.999), ..., ...),
    "trainer.weight_decay": (0.1, 0.1, ..., 0.01),
    "evaluator": (
        *[c.Evaluator(every=5)] * 2,
        c.Evaluator(samples=32, temperature=1, top_p=0.7),
        None,
    ),
    "steps": (500, None, ..., None),
    "epochs": (None, 20, None, 1),
    "engine.memory_fraction": ("auto", 0.6, "auto", ...),
    "resources.nodes": (1, 2, ..., 1),
}


def load(name, *overrides, size=None):
    return load_config(CONFIGS / f"{name}.py", overrides, size).experiment


@pytest.mark.parametrize("name", RECIPES)
def test_a_full_size_has_its_recipes_values(name):
    full, column = load(name, size="full"), RECIPES.index(name)
    expected = {key: row[column] for key, row in TABLE.items() if row[column] is not ...}
    assert {key: attrgetter(key)(full) for key in expected} == expected


def test_check_says_how_a_config_differs_from_the_paper(project, capsys, monkeypatch):
    assert run_command(["check", "tiny.py"]) == 0
    assert "\n  sampler.prompts: 4 (paper: 512)\n" in capsys.readouterr().out
    monkeypatch.delenv("MODEL_PATH")
    assert differences(load("dapo_paper", size="full")) == {}
    changed = load("dapo_paper", "filter=none", "loss.type=cispo", "model.lora={}", size="full")
    assert differences(changed) == {
        "model.lora": {"here": "on", "paper": None},
        "filter": {"here": None, "paper": "on"},
        "loss.type": {"here": "cispo", "paper": "vanilla"},
    }


@pytest.mark.parametrize(
    ("name", "model", "environment"),
    [
        ("dapo_paper", "qwen2", {}),
        ("dapo_flashrl_32b_int8", "qwen2", {}),
        ("adaptive_qwen35", "qwen3_5_recurrent", {}),
        ("dapo_math_24gb", "qwen2", {}),
        ("dapo_math_tools", "qwen2", {}),
        (
            "dapo_math_async",
            "qwen3_moe",
            {"ENABLE_RETURN_ROUTED_EXPERTS": "1", "LOSS_TYPE": "gspo"},
        ),
    ],
)
def test_a_small_size_trains_on_a_tiny_model(name, model, environment, project, monkeypatch):
    # The tiny model answers with a random number, so one digit is sometimes right.
    rows = [{"instruction": f"Say {n}.", "input": "", "output": n % 10} for n in range(40)]
    Path("data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    save = save_with_vision if "qwen3_5" in model else partial(save_model, name=model)
    folder = save("model", max_position_embeddings=1024)
    for variable, value in {"SIZE": "small", "MODEL_PATH": folder, **environment}.items():
        monkeypatch.setenv(variable, value)
    assert load(name, size="full").name == name
    room = ["data.max_prompt_tokens=600"] * (name == "dapo_math_tools")  # its tokens are bytes
    assert train("steps=2", *room, config=CONFIGS / f"{name}.py") == 0
    last = lines("metrics.jsonl", f"runs/{name}")[-1]
    assert last["step"] == 2 and last["train/grad_norm"] > 0
    assert (last["mismatch/fresh_abs_mean"] or 0) < (0.05 if "int8" in name else 1e-4)
    AutoModelForCausalLM.from_pretrained(f"runs/{name}/hf/final")


def test_loss_type_and_overrides_bring_the_types_own_clips(monkeypatch):
    typed = load("dapo_math_async", "loss.clip_low=0.001", "loss.type=gspo").loss
    assert typed == c.PolicyLoss(type="gspo", clip_low=0.001)
    monkeypatch.setenv("LOSS_TYPE", "gspo")
    assert load("dapo_math_async").loss == c.PolicyLoss(type="gspo")
    assert {load(name, size="full").loss.clip_high for name in RECIPES[:3]} == {4e-4}


def test_inner_sections_go_on_and_off_and_quantization_outlives_a_change_of_engine():
    assert load("adaptive_qwen35", "loss.critic={}").loss.critic == c.Critic()
    assert load("dapo_math_24gb", "model.lora=none").model.lora is None
    assert load("dapo_math_24gb", "model.lora.alpha=1", size="full").model.lora.rank == 32
    assert load("dapo_math_tools", "agent.max_turns=2").agent.max_turns == 2
    assert load("dapo_math_tools", "agent=none").agent is None
    assert load("dapo_flashrl_32b_int8", "engine=vllm").engine == c.VLLM(quantization="int8")


@pytest.mark.parametrize(
    ("model", "overrides", "cause"),
    [
        (None, "trainer.routing_replay=true", "routing_replay .* has no experts"),
        (None, "trainer.routing_replay=true trainer.compile=true", "routing_replay .* compile"),
        ("qwen3_moe", "engine.quantization=int8", "int8 cannot quantize this model's experts"),
        (None, "engine.quantization=fp8", "quantization: Input should be 'int8'"),
        (
            "qwen3_5_recurrent",
            "resources.workers_per_node=2 trainer.sequence_parallel=2",
            "sequence_parallel cannot split this model's recurrent layers",
        ),
        (None, "model.lora.targets=['qproj']", "did you mean 'q_proj'"),
        (None, "model.lora=none model.lora.rank=2", "no effect with model.lora=none"),
        (None, "progress_bonus=0.2", "progress_bonus .* cancels out"),
        (None, "judger=style", "style judger .* filter.metric=reward"),
        (None, "curriculum.column=level", "in the column level"),
        (None, "curriculum={} data.train.weight=2", "curriculum .* weights"),
        (None, "temperature_control={} sampler.temperature=2", "outside its bounds"),
        (None, "temperature_control={} engine=vllm sampler.top_p=0.9", "tis_cap=none"),
        (None, "loss.type=gspo loss.critic={}", "gspo .* critic"),
        (None, "loss.critic={} loss.advantage=rloo", "advantage has no effect with a critic"),
        (None, "loss.type=cispo loss.dual_clip=3", "dual_clip has no effect on cispo"),
        (None, "loss.type=reference:reinforce loss.clip_low=0.1", "clip_low has no effect"),
        (None, "loss.type=absent:loss", "cannot import absent:loss"),
        (None, "loss.kl_estimator=k1", "kl_estimator has no effect without kl_coef"),
        (None, "loss.tis_cap=none loss.tis_mode=mask", "tis_mode has no effect without tis_cap"),
        (None, "agent.max_turns=3", "functions: Field required"),
    ],
)
def test_a_combination_that_cannot_work_is_refused_by_name_before_any_weights_load(
    model, overrides, cause, project, monkeypatch, capsys
):
    path = [f"model.path={save_model('model', model)}"] if model else []
    monkeypatch.delattr(ModelSource, "load_weights")
    assert train(*path, *overrides.split()) == 2
    assert re.search(cause, capsys.readouterr().err.splitlines()[-1])


EXAMPLES = re.findall(
    r"```python\n(.*?)```", (CONFIGS.parent / "docs/extending.md").read_text(), re.DOTALL
)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda code: re.findall(r"def (\w+)", code)[0])
def test_each_example_of_the_docs_is_called_in_a_run(example, project):
    name = re.findall(r"def (\w+)", example)[0]
    spy = "\\1    open('called', 'w').close()\n"
    room = "experiment = experiment.replace(sampler=c.Sampler(prompts=4, max_tokens=96))\n"
    Path("tiny.py").write_text(
        CONFIG + room + re.sub(f'(def {name}.*\n(?: +""".*\n)?)', spy, example)
    )
    overrides = [
        "steps=1",
        "evaluator=none",
        "data.max_prompt_tokens=500",
        "trainer.pack_tokens=999",
    ]
    assert train(*overrides, "model.config_overrides.max_position_embeddings=999") == 0
    assert Path("called").exists() or "c.Tools" in example  # a random model calls no tool

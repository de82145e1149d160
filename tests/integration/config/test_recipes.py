"""The shipped configs: their small sizes end to end, and what cannot be combined."""

import json
import re
from functools import partial
from pathlib import Path

import pytest
from project import CONFIG, CONFIGS, lines, train
from tiny import save_model, save_teacher, save_with_vision
from transformers import AutoModelForCausalLM

from xdapo.cli import run_command
from xdapo.config.loading import load_experiment
from xdapo.config.paper import differences
from xdapo.model.source import ModelSource


def load(name, *overrides, size=None):
    return load_experiment(CONFIGS / f"{name}.py", overrides, size)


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
        ("distill", "llama", {"TEACHER_PATH": "teacher"}),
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
    save_teacher("teacher")
    for variable, value in {"SIZE": "small", "MODEL_PATH": folder, **environment}.items():
        monkeypatch.setenv(variable, value)
    assert load(name, size="full").name == name
    room = ["data.max_prompt_tokens=600"] * (name == "dapo_math_tools")  # its tokens are bytes
    assert train("steps=2", *room, config=CONFIGS / f"{name}.py") == 0
    last = lines("metrics.jsonl", f"runs/{name}")[-1]
    assert last["step"] == 2 and last["train/grad_norm"] > 0
    assert (last["mismatch/fresh_abs_mean"] or 0) < (0.05 if "int8" in name else 1e-4)
    AutoModelForCausalLM.from_pretrained(f"runs/{name}/hf/final")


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


PAGES = [CONFIGS.parent / f"docs/{name}.md" for name in ("extending", "environments", "agents")]
EXAMPLES = re.findall(r"```python\n(.*?)```", "".join(map(Path.read_text, PAGES)), re.DOTALL)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda code: re.findall(r"def (\w+)", code)[0])
def test_each_example_of_the_docs_is_called_in_a_run(example, project, monkeypatch, capsys):
    name = re.findall(r"def (\w+)", example)[0]
    spy = "\\1\\2    open('called', 'w').close()\n"
    room = "experiment = experiment.replace(sampler=c.Sampler(prompts=4, max_tokens=96))\n"
    Path("tiny.py").write_text(
        CONFIG + room + re.sub(f'(( *)def {name}.*\n(?: +""".*\n)?)', spy, example)
    )
    overrides = [
        "steps=1",
        "evaluator=none",
        "data.max_prompt_tokens=500",
        "trainer.pack_tokens=999",
    ]
    if "class Guess" in example:
        monkeypatch.delenv("DATA_PATH")
    status = train(*overrides, "model.config_overrides.max_position_embeddings=999")
    assert status == 0 or "made no update" in capsys.readouterr().err  # it earns no reward
    assert Path("called").exists() or "c.Tools" in example  # a random model calls no tool

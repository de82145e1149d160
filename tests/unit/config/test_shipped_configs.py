from operator import attrgetter

import pytest
from project import CONFIGS

from xdapo import config as c
from xdapo.config.loading import load_experiment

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
    return load_experiment(CONFIGS / f"{name}.py", overrides, size)


@pytest.mark.parametrize("name", RECIPES)
def test_a_full_size_has_its_recipes_values(name):
    full, column = load(name, size="full"), RECIPES.index(name)
    expected = {key: row[column] for key, row in TABLE.items() if row[column] is not ...}
    assert {key: attrgetter(key)(full) for key in expected} == expected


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

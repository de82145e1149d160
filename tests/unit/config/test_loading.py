import re

import pytest
import torch
from paths import ROOT

from xdapo import config as c
from xdapo.config.loading import load_experiment
from xdapo.errors import InputError

ASYNC, SYNC = ROOT / "configs/dapo_math_async.py", ROOT / "configs/grpo_math_sync.py"


def load(*overrides, path=ASYNC):
    return load_experiment(path, overrides)


def test_overrides_reach_any_field_with_its_own_type():
    experiment = load(
        *("name=007", "trainer.lr=3e-6", "trainer.betas=(0.8,0.9)", "trainer.warmup=0.1"),
        *("schedule.partial_rollouts=false", "loss.dual_clip=none", "data.system=42"),
        *("data.template={problem} x=1", 'sampler.stop=["\\n", 7]', "model.config_overrides.a.b=2"),
    )
    assert (experiment.name, experiment.data.system) == ("007", "42")
    assert (experiment.trainer.lr, experiment.trainer.betas) == (3e-6, (0.8, 0.9))
    assert (experiment.schedule.partial_rollouts, experiment.loss.dual_clip) == (False, None)
    assert (experiment.data.template, experiment.sampler.stop) == ("{problem} x=1", ("\n", 7))
    assert (experiment.model.config_overrides, experiment.trainer.warmup) == ({"a": {"b": 2}}, 0.1)


def test_overrides_pick_kinds_and_turn_sections_off_and_on():
    experiment = load(
        "schedule.oversample=1", "schedule=synchronous", "filter=none", "evaluator=none"
    )
    assert experiment.schedule == c.Synchronous(oversample=1)
    assert experiment.filter is experiment.evaluator is None
    assert load("engine=embedded").engine == load().engine
    assert load("filter.max_batches=3", path=SYNC).filter == c.DynamicSampling(max_batches=3)


def test_a_field_of_a_section_that_is_turned_off_is_refused():
    with pytest.raises(InputError, match="no effect with filter=none"):
        load("filter.max_batches=5", "filter=none")


def test_a_section_that_was_reset_takes_new_data():
    data = load("data={}", "data.train=mine.jsonl", "data.max_prompt_tokens=64").data
    assert data.train == "mine.jsonl"


def test_epochs_replace_steps():
    experiment = load("epochs=2")
    assert (experiment.steps, experiment.epochs) == (None, 2)


def test_the_command_line_beats_the_environment_which_beats_the_file(monkeypatch):
    monkeypatch.setenv("WORK_DIR", "from-env")
    monkeypatch.setenv("EVAL_DATA_PATH", "eval.jsonl")
    loaded = load_experiment(ASYNC, ["work_dir=typed"])
    assert (loaded.work_dir, loaded.data.eval) == ("typed", "eval.jsonl")
    assert list(loaded._overrides) == [
        "data.eval=eval.jsonl (from EVAL_DATA_PATH)",
        "work_dir=typed",
    ]


def test_new_training_data_drops_the_configs_evaluation_file(tmp_path, monkeypatch):
    path = tmp_path / "config.py"
    path.write_text(
        "from xdapo import config as c\n"
        "experiment = c.Experiment(name='x', steps=1, data=c.Data(train='a', eval='b'))"
    )
    assert load(path=path).data.eval == "b"
    monkeypatch.setenv("DATA_PATH", "mine.jsonl")
    assert load(path=path).data.eval is None


@pytest.mark.parametrize("path", [ASYNC, SYNC])
def test_small_makes_room_for_real_data_however_it_is_named(path, monkeypatch):
    typed = load("data.train=mine.jsonl", path=path)
    assert load(path=path).sampler.max_tokens < 64 < typed.sampler.max_tokens
    monkeypatch.setenv("DATA_PATH", "mine.jsonl")
    assert dict(load(path=path)) == dict(typed)


@pytest.mark.parametrize(
    ("environment", "has_gpu", "size"),
    [
        ({}, True, "small size, because MODEL_PATH is not set"),
        ({"MODEL_PATH": "m"}, False, "small size, because there is no GPU"),
        ({"MODEL_PATH": "m"}, True, "full size, because there is a GPU and MODEL_PATH is set"),
        ({"MODEL_PATH": "m", "SIZE": "small"}, True, "small size, because SIZE=small"),
        ({"SIZE": "full"}, False, "full size, because SIZE=full"),
    ],
)
@pytest.mark.parametrize("path", [ASYNC, SYNC])
def test_the_size_is_chosen_and_explained(path, environment, has_gpu, size, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    loaded = load_experiment(path)
    assert loaded._size == size
    assert (loaded.trainer.pack_tokens == 32768) == size.startswith("full")


def test_the_async_configs_small_size_keeps_its_asynchrony():
    small = load()
    assert small.schedule.oversample > 0
    assert small.schedule.partial_rollouts and small.schedule.max_staleness > 0
    assert small.filter and small.loss.tis_cap


def test_the_recipes_switches_take_effect(monkeypatch):
    monkeypatch.setenv("LOSS_MODE", "eager")
    monkeypatch.setenv("LOSS_TYPE", "grpo")
    assert (load().loss.mode, load().loss.type) == ("eager", "grpo")
    monkeypatch.setenv("SP_SIZE", "4")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert (load().trainer.sequence_parallel, load().resources.nodes) == (4, 2)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("SIZE", "medium", "full or small"),
        ("SP_SIZE", "0", "sequence_parallel"),
        ("ENABLE_RETURN_ROUTED_EXPERTS", "2", "routing_replay"),
        ("LOSS_TYPE", "other", "unknown loss 'other'; the choices are vanilla, grpo"),
    ],
)
def test_a_switch_that_cannot_take_effect_is_refused(name, value, cause, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=cause):
        load()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (
            "experiment = c.Sampler(promts=3)",
            "line 2: Sampler: unknown field 'promts'; did you mean 'prompts'",
        ),
        (
            "experiment = c.Sampler(prompts=0)",
            "line 2: Sampler.prompts: Input should be greater than 0, not 0",
        ),
        ("experiment = c.Experiment(name='x')", "exactly one of steps and epochs"),
        ("experiment = c.Samplr()", "line 2: AttributeError"),
        ("experiment = (", "SyntaxError"),
        ("other = 1", "must define `experiment"),
    ],
)
def test_a_bad_config_module_is_refused_with_its_line(source, cause, tmp_path):
    (tmp_path / "config.py").write_text(f"from xdapo import config as c\n{source}\n")
    with pytest.raises(InputError, match=re.escape(cause)):
        load(path=tmp_path / "config.py")


def test_a_field_that_takes_a_number_or_a_word_is_refused_in_one_line():
    with pytest.raises(InputError) as refusal:
        load("engine=vllm", "engine.tensor_parallel=0")
    assert str(refusal.value) == (
        "engine.vllm.tensor_parallel: Input should be greater than 0, not 0 (it may also be 'auto')"
    )

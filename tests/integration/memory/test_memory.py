"""Whether full-size runs fit their GPUs by estimate, and what a launch does if they do not."""

import importlib.util
import json
import re
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from full_size import MODELS, save_without_weights
from project import CONFIGS, train

from xdapo import config as c
from xdapo.checkpoint.resume_point import prepare_resume
from xdapo.cli import run_command
from xdapo.config.loading import load_experiment
from xdapo.memory.estimate import estimate_memory
from xdapo.model.source import ModelSource
from xdapo.orchestrator.setup import memory_inputs, open_run, prepare
from xdapo.resources import hardware
from xdapo.resources.gpu import Gpu

pytestmark = pytest.mark.usefixtures("project")

FIND_SPEC = importlib.util.find_spec
ASYNC, PAPER, APART = "dapo_math_async", "dapo_paper", "dapo_math_disaggregated"
SMALL, DENSE, MOE, LARGE = "Qwen2.5-1.5B", "Qwen3-8B", "Qwen3-30B-A3B", "Qwen2.5-32B"
# The config, its model, its documented nodes, and the label of its GPUs.
SHIPPED = [
    (ASYNC, DENSE, 1, 80),
    (ASYNC, MOE, 1, 80),
    (APART, DENSE, 1, 80),
    (APART, LARGE, 2, 80),
    ("dapo_math_tools", DENSE, 1, 80),
    ("grpo_math_sync", DENSE, 1, 80),
    (PAPER, LARGE, 16, 80),
    ("dapo_flashrl_32b_int8", LARGE, 2, 80),
    ("adaptive_qwen35", "Qwen3.5-0.8B", 1, 80),
    ("dapo_math_one_gpu", SMALL, 1, 80),
    ("dapo_math_24gb", SMALL, 1, 24),
    ("distill", SMALL, 1, 80),
]


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return {name: save_without_weights(tmp_path_factory.mktemp("shape"), name) for name in MODELS}


@pytest.fixture(autouse=True)
def login_node(project, models, monkeypatch):
    """It has no GPU and no vLLM, and data whose prompts are as long as the recipes allow."""
    monkeypatch.delattr(ModelSource, "load_weights")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    has_vllm(monkeypatch, False)
    monkeypatch.setenv("TEACHER_PATH", models[LARGE])
    rows = [{"question": f"{n}" + "?" * (20 * n), "answer": n} for n in range(100)]
    Path("long.jsonl").write_text("\n".join(map(json.dumps, rows)))


def has_vllm(monkeypatch, is_installed):
    def find_spec(name, *rest):
        return is_installed if name == "vllm" else FIND_SPEC(name, *rest)

    monkeypatch.setattr(importlib.util, "find_spec", find_spec)
    monkeypatch.setattr(hardware, "find_spec", find_spec)


@pytest.fixture
def check(models, capsys):
    def run(config, model, *overrides, gb=80):
        arguments = [f"model.path={models[model]}", "data.train=long.jsonl", *overrides]
        path = str(CONFIGS / f"{config}.py")
        status = run_command(["check", path, "--json", f"--gpu-gb={gb}", *arguments])
        out, err = capsys.readouterr()
        report = json.loads(out)
        return SimpleNamespace(
            status=status,
            report=report,
            memory=report["memory_estimate"],
            chosen=report["chosen_settings"],
            notices=" ".join(err.split()),
        )

    return run


@pytest.fixture
def gpus(monkeypatch):
    """Gives this machine GPUs. A launch that passes the check of memory raises StartedError."""

    def install(count, gigabytes):
        properties = SimpleNamespace(total_memory=gigabytes * 1e9)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)

    def start(*arguments, **keywords):
        raise StartedError

    monkeypatch.setattr("xdapo.orchestrator.setup.prepare_resume", start)
    monkeypatch.setattr("xdapo.orchestrator.evaluate_only.open_runtime", start)
    return install


def estimated(spec):
    return estimate_memory(spec.experiment, memory_inputs(spec))


class StartedError(Exception):
    pass


def test_a_label_gives_a_gpus_size_and_what_tensors_can_use():
    assert (Gpu.labelled(80).total, Gpu.labelled(80).usable) == (85e9, 79e9)
    assert Gpu.labelled(24).usable == 23.5e9


def test_every_shipped_config_is_among_those_that_must_fit():
    assert {row[0] for row in SHIPPED} == {path.stem for path in CONFIGS.glob("*.py")}


@pytest.mark.parametrize(("config", "model", "nodes", "gb"), SHIPPED)
def test_a_shipped_config_fits_its_gpus_with_vllm(config, model, nodes, gb, check, monkeypatch):
    has_vllm(monkeypatch, True)
    monkeypatch.setenv("WORLD_SIZE", str(nodes))
    result = check(config, model, *["engine=vllm"] * (config == "adaptive_qwen35"), gb=gb)
    assert (result.status, result.memory["fits"]) == (0, True)
    assert (result.report["engine"], result.report["nodes"]) == ("vllm", nodes)
    assert max(result.memory["training_gb"], result.memory["generating_gb"]) <= min(79, gb)
    assert "by estimate" not in result.notices


@pytest.mark.parametrize(
    ("config", "model", "gb"),
    [
        ("dapo_math_one_gpu", SMALL, 80),
        ("dapo_math_24gb", SMALL, 24),
        ("adaptive_qwen35", "Qwen3.5-0.8B", 24),
    ],
)
def test_a_one_card_config_fits_with_the_embedded_engine(config, model, gb, check):
    result = check(config, model, gb=gb)
    assert (result.status, result.memory["fits"]) == (0, True)
    assert (result.report["engine"], result.report["ranks"]) == ("embedded", 1)
    assert "full size, because --gpu-gb is given" in result.notices


def test_no_process_of_the_papers_recipe_holds_30_gb_of_host_memory(check):
    assert check(PAPER, LARGE, "resources.nodes=16").memory["host_gb"] < 30


def test_the_moments_leave_the_gpu_only_where_memory_needs_it(check):
    roomy = check("dapo_math_one_gpu", SMALL)
    assert roomy.chosen["trainer.offload_optimizer"] is False
    embeddings = 151936 * 1536 / 1e9  # the largest weight of an export
    assert roomy.memory["host_gb"] == pytest.approx(12 * 1.544 + 4 * embeddings, rel=0.01)
    tight = check(ASYNC, MOE, "engine=vllm")
    assert tight.chosen["trainer.offload_optimizer"] is True
    layer_twice = 2 * 4 * 0.623
    assert tight.memory["host_gb"] == pytest.approx((8 + 12) / 8 * 30.53 + layer_twice, rel=0.01)
    assert not check(ASYNC, MOE, "engine=vllm", "trainer.offload_optimizer=false").memory["fits"]
    # Training would fit with them, but vLLM's cache would have to shrink.
    assert check(ASYNC, DENSE, "engine=vllm").chosen["trainer.offload_optimizer"] is True
    assert check(APART, SMALL, "engine=vllm").chosen["trainer.offload_optimizer"] is False


def test_as_few_layers_are_checkpointed_as_fit(check):
    auto = check("dapo_math_one_gpu", SMALL)
    count = auto.chosen["trainer.checkpointed_layers"]
    fewer = check("dapo_math_one_gpu", SMALL, f"trainer.checkpointed_layers={count - 1}")
    assert 0 < count < 28
    assert auto.memory["training_gb"] <= 0.85 * 85 < fewer.memory["training_gb"] + 0.05
    assert check("dapo_math_one_gpu", SMALL, gb=141).chosen["trainer.checkpointed_layers"] == 0


@pytest.mark.parametrize(
    ("model", "overrides"),
    [
        (SMALL, ["model.kernels=plain"]),
        (SMALL, ["model.dtype=float32"]),
        (SMALL, ["trainer.activation_checkpointing=false", "trainer.pack_tokens=4096"]),
        ("Qwen3.5-0.8B", []),
    ],
)
def test_the_checkpointed_layers_are_left_alone_where_the_estimate_is_rough(
    model, overrides, check
):
    assert "trainer.checkpointed_layers" not in check("dapo_math_one_gpu", model, *overrides).chosen


def test_vllm_gets_the_fewest_devices_and_the_most_memory_that_fit(check):
    def sizes(*arguments):
        chosen = check(ASYNC, *arguments, "engine=vllm").chosen
        return chosen["engine.tensor_parallel"], chosen["engine.memory_fraction"]

    assert sizes(DENSE) == (1, 0.8)
    assert sizes(MOE, "engine.expert_parallel=8")[0] == 8
    devices, fraction = sizes(MOE)
    assert devices == 2 and 0.6 < fraction < 0.8
    more = check(ASYNC, MOE, "engine=vllm", f"engine.memory_fraction={fraction + 0.01}")
    assert (more.status, more.memory["fits"]) == (0, False)
    assert "while generating" in more.notices


def test_more_than_a_third_train_if_a_third_would_not_fit(check):
    assert check(APART, DENSE, "engine=vllm").report["ranks"] == 3
    two_nodes = APART, LARGE, "engine=vllm", "resources.nodes=2"
    ranks = check(*two_nodes).report["ranks"]
    assert ranks > 6
    assert not check(*two_nodes, f"schedule.trainers={ranks - 2}").memory["fits"]


@pytest.mark.parametrize(
    ("config", "model", "overrides", "cause", "remedy"),
    [
        (
            PAPER,
            LARGE,
            "resources.nodes=16 engine=vllm engine.tensor_parallel=1 engine.memory_fraction=0.8",
            "vLLM cannot start: its weights and one request take 71.4 GB",
            "engine.tensor_parallel=auto",
        ),
        (ASYNC, MOE, "", "while training", "engine=vllm"),
        (ASYNC, MOE, "engine=vllm loss.mode=eager", "while training", "loss.mode=chunk"),
        (APART, LARGE, "engine=vllm schedule.trainers=4", "while training", "trainer.offload=true"),
        ("dapo_math_one_gpu", DENSE, "", "while training", "trainer.offload=true"),
        ("dapo_math_one_gpu", LARGE, "loss.mode=eager", "while training", "loss.mode=chunk "),
    ],
)
def test_a_run_far_over_is_refused_with_remedies_that_work(
    config, model, overrides, cause, remedy, check
):
    refused = check(config, model, *overrides.split())
    assert (refused.status, refused.memory["fits"]) == (2, False)
    assert cause in refused.notices
    named = re.search(r"make it fit: (.*) \(resources", refused.notices)[1]
    assert remedy in named
    for each in named.split(", or "):
        assert check(config, model, *overrides.split(), *each.split()).memory["fits"], each
    overruled = check(config, model, *overrides.split(), "resources.check_memory=false")
    assert overruled.status == 0 and cause in overruled.notices


def test_a_model_that_nothing_helps_is_told_so(check):
    result = check("dapo_math_one_gpu", LARGE, gb=1)
    assert result.status == 2 and "needs a smaller model" in result.notices


def test_vllms_own_arguments_about_memory_count(check):
    one_device = PAPER, LARGE, "resources.nodes=16", "engine=vllm", "engine.tensor_parallel=1"
    usual = check(*one_device).memory["generating_parts_gb"]
    arguments = {"kv_cache_dtype": "fp8", "cpu_offload_gb": 20, "kv_cache_memory_bytes": 10**10}
    result = check(*one_device, f"engine.args={json.dumps(arguments)}")
    parts = result.memory["generating_parts_gb"]
    assert result.memory["fits"]
    assert parts["one_request_cache"] == pytest.approx(usual["one_request_cache"] / 2, rel=0.01)
    assert parts["one_request_cache"] + parts["further_cache"] == pytest.approx(10, rel=0.01)


def test_a_budget_with_no_room_for_vllms_activations_does_not_fit_but_is_only_warned(check):
    arguments = "engine=vllm", "engine.memory_fraction=0.4"
    result = check("dapo_math_24gb", DENSE, *arguments, gb=40)
    parts = result.memory["generating_parts_gb"]
    assert parts["engine_weights"] + parts["one_request_cache"] < 0.4 * 42.5
    assert (result.status, result.memory["fits"]) == (0, False)
    assert "vLLM cannot start" in result.notices


def test_a_cache_of_a_fixed_size_is_named_as_the_cause(check):
    result = check(ASYNC, DENSE, "engine=vllm", 'engine.args={"kv_cache_memory_bytes": 9e10}')
    assert result.status == 2 and "Leave out engine.args.kv_cache_memory_bytes" in result.notices


@pytest.mark.parametrize("size", ["0", "-80", "nan", "inf", "80GB", ""])
def test_a_bad_gpu_size_is_refused(size, capsys):
    assert run_command(["check", "tiny.py", f"--gpu-gb={size}"]) == 2
    assert "--gpu-gb needs a GPU's size" in capsys.readouterr().err


def test_the_text_report_for_gpus_sets_the_cpu_aside_and_gives_the_answer(capsys):
    assert run_command(["check", "tiny.py", "--gpu-gb", "80"]) == 0
    out, err = capsys.readouterr()
    assert "resources.device=cpu is set aside" in err
    assert "device: cuda\n" in out and "available: 79 GB, and it fits\n" in out


HUGE = ["resources.device=auto", "model.config_overrides.vocab_size=1000000000"]


def test_a_new_launch_is_refused_and_leaves_no_folder(gpus, capsys):
    gpus(1, 85)
    for _ in range(2):
        assert train(*HUGE) == 2
        assert "resources.check_memory=false" in capsys.readouterr().err
        assert not Path("runs").exists()
    assert run_command(["check", "tiny.py", *HUGE]) == 0
    assert "by estimate the run needs" in capsys.readouterr().err
    with pytest.raises(StartedError):
        train(*HUGE, "resources.check_memory=false")


def test_a_launch_that_is_a_little_over_is_only_warned(gpus, capsys):
    gpus(1, 85)
    fixed = [*HUGE, "trainer.offload_optimizer=false"]
    peak = estimated(prepare(load_experiment(Path("tiny.py"), fixed))[0]).peak / 1e9
    gpus(1, peak / 1.16 * 85 / 79)
    assert train(*fixed) == 2
    capsys.readouterr()
    gpus(1, peak / 1.14 * 85 / 79)
    with pytest.raises(StartedError):
        train(*fixed)
    assert "by estimate the run needs" in capsys.readouterr().err


def test_a_resume_is_only_warned(gpus, capsys):
    gpus(1, 85)
    Path("runs/tiny/journal").mkdir(parents=True)
    Path("runs/tiny/config.json").write_text('{"format_version": 2}')
    Path("runs/tiny/journal/step-000001.msgpack").touch()
    assert train(*HUGE) == 2  # it never got through its first step
    capsys.readouterr()
    Path("runs/tiny/journal/step-000002.msgpack").touch()
    with pytest.raises(StartedError):
        train(*HUGE)
    assert "by estimate the run needs" in capsys.readouterr().err


def test_an_evaluation_is_not_refused_for_training_memory(gpus):
    gpus(1, 85)
    wide = ["resources.device=auto", "model.config_overrides.vocab_size=100000000"]
    assert train(*wide) == 2
    with pytest.raises(StartedError):
        run_command(["eval", "tiny.py", *wide])


def test_a_resume_on_other_gpus_sees_no_changed_setting(gpus, monkeypatch):
    has_vllm(monkeypatch, True)
    overrides = ["resources.device=auto", "engine=vllm", "engine.memory_fraction=auto"]
    experiment = load_experiment(Path("tiny.py"), overrides)
    monkeypatch.setattr("xdapo.orchestrator.setup.check_fits_memory", lambda *_, **__: None)
    monkeypatch.setattr("xdapo.orchestrator.setup.join_cluster", lambda _: nullcontext())
    monkeypatch.setattr("xdapo.orchestrator.setup.prepare_resume", prepare_resume)

    def opened():
        run = open_run(experiment, accept_changes=False, replay=True)
        run.resources.close()
        return run.spec.experiment, run.resume_point.settings

    gpus(1, 85)
    first, stored = opened()
    gpus(1, 5)
    second, settings = opened()
    assert first.engine.memory_fraction > second.engine.memory_fraction
    assert settings.changes_since(stored.record) == []


def test_a_launcher_without_a_gpu_sizes_vllm_for_80_gb_and_gives_no_answer(monkeypatch):
    has_vllm(monkeypatch, True)
    monkeypatch.setenv("RAY_ADDRESS", "never-contacted")
    save_without_weights("model", LARGE)
    Path("model/model.safetensors").touch()
    cluster = ["resources.device=cuda", "resources.nodes=16", "resources.workers_per_node=8"]
    spec, _ = prepare(
        load_experiment(CONFIGS / f"{PAPER}.py", [*cluster, "model.path=model"], "full")
    )
    trainer = spec.experiment.trainer
    assert (spec.experiment.engine.tensor_parallel, len(spec.placement.engines)) == (2, 64)
    assert (trainer.offload_optimizer, trainer.checkpointed_layers) == (True, None)
    assert estimated(spec).fits is None


def test_auto_outlives_a_change_of_engine_and_is_the_default_on_a_cpu():
    def engine(*overrides):
        return load_experiment(CONFIGS / f"{ASYNC}.py", overrides, "full").engine

    vllm = engine("engine=vllm")
    assert vllm == c.VLLM(max_requests=2048, memory_fraction="auto", tensor_parallel="auto")
    assert (vllm.resolved_memory_fraction, vllm.resolved_tensor_parallel) == (0.6, 1)
    assert engine().resolved_memory_fraction == 0.5


def test_a_teacher_is_sharded_in_the_estimate_and_offloaded_only_if_it_must_be(check):
    sharded, weights_gb = check("distill", SMALL), 2 * 32.76
    for phase in ("training", "generating"):
        held = sharded.memory[f"{phase}_parts_gb"]["teacher_weights"]
        assert held == pytest.approx(weights_gb / 8, rel=0.01)
    assert sharded.memory["fits"] and sharded.chosen["teacher.offload"] is False
    assert sharded.memory["host_gb"] < weights_gb / 8

    one_card = ["distill", SMALL, "resources.workers_per_node=1"]
    offloaded = check(*one_card, gb=48)
    assert offloaded.memory["fits"] and offloaded.chosen["teacher.offload"] is True
    embeddings_and_head_gb = 2 * 2 * 152064 * 5120 / 1e9
    held = offloaded.memory["training_parts_gb"]["teacher_weights"]
    assert held == pytest.approx(embeddings_and_head_gb, rel=0.01)
    refused = check(*one_card, "teacher.offload=false", gb=48)
    assert refused.status == 2 and "teacher.offload=true" in refused.notices

"""Real vLLM: against transformers' own forward pass, and in whole runs on Ray."""

import copy
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from generation import request
from launcher import LAUNCH, actor_logs, checked_steps, launch, outside_addresses, traced
from paths import HELPERS, ROOT
from project import AGENT, CONFIG, judge_with, lines
from tiny import EOS, VOCABULARY, make_model, make_tokenizer, save_model
from vllm_engine import LONG_PROMPT, ON_GPU, SHAPE, TEMPERATURE, gap, load, own_engine, run

from xdapo import config as c
from xdapo.engine.backend import EngineSetup
from xdapo.engine.job import Job
from xdapo.engine.vllm.backend import VllmBackend, engine_arguments, graph_sizes
from xdapo.model.checksum import checksum
from xdapo.model.description import describe_model
from xdapo.model.source import find_model
from xdapo.trainer.offline_export import export_base
from xdapo.types import FinishReason

pytestmark = pytest.mark.vllm

TWO = "resources.workers_per_node=2"
# On a CPU without VNNI, the sums in vLLM's int8 kernel saturate.
INT8_TOLERANCE = 0.1 if ON_GPU or torch.cpu._is_vnni_supported() else 0.6


@pytest.fixture(scope="module")
def model_dir(tmp_path_factory):
    """With tied embeddings."""
    folder = tmp_path_factory.mktemp("model")
    make_model(**SHAPE).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def engine(model_dir, tmp_path_factory):
    """Started from a folder with no weight files."""
    folder = tmp_path_factory.mktemp("weightless") / "model"
    shutil.copytree(model_dir, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    model = c.Model(path=folder)
    config = c.VLLM(max_requests=4, memory_fraction=0.2, args={"max_num_batched_tokens": 400})
    setup = EngineSetup(model, config, torch.float32, ON_GPU, True, 320, has_temperature=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        yield VllmBackend(setup, find_model(model, needs_weights=False), "127.0.0.1")


def test_an_engine_needs_no_weight_file_and_a_load_leaves_nothing_random(engine):
    assert not list(Path(engine._engine.model_config.model).glob("*.safetensors"))
    load(engine, model := make_model(**SHAPE))
    assert gap(model, run(engine)) < 1e-3
    assert attention_scales(engine) == {1.0}


def attention_scales(engine):
    """The trainer does not send these, and only a GPU's kernels read them."""
    modules = engine._engine.apply_model(lambda m: list(m.modules()))[0]
    names = [f"_{part}_scale{form}" for part in "qkv" for form in ("", "_float")]
    layers = [module for module in modules if hasattr(module, "_k_scale")]
    return {float(getattr(layer, name)) for layer in layers for name in names}


@pytest.mark.parametrize("sleeps", [False, True])
def test_after_a_load_no_old_weight_or_cache_is_left(engine, sleeps):
    from xdapo.engine.vllm.worker import _tied_heads  # it imports vLLM

    assert list(_tied_heads(engine._engine.apply_model(lambda m: m)[0])) == [
        "model.embed_tokens.weight"
    ]
    for seed in (1, 2):
        model = make_model(seed=seed, **SHAPE)
        run(engine, steps=3, prompt=LONG_PROMPT)  # leaves a batch in flight
        if sleeps:
            engine.sleep()
        assert load(engine, model) == [{n: checksum(p) for n, p in model.named_parameters()}]
        job = run(engine, prompt=LONG_PROMPT)
        assert gap(model, job) < 1e-3 < 0.1 < gap(make_model(seed=seed - 1, **SHAPE), job)


@pytest.mark.parametrize("first_part", [1, 6, 11])
def test_an_interrupted_response_goes_on_within_its_limit(engine, first_part):
    load(engine, model := make_model(**SHAPE))
    first = run(engine, steps=first_part)
    rest = run(engine, response=first.ids)
    assert (first.finish, rest.finish, len(rest.ids)) == (
        None,
        FinishReason.LENGTH,
        12 - first_part,
    )
    assert max(gap(model, first), gap(model, rest)) < 1e-3


def test_a_response_goes_on_from_ids_in_the_padded_part_of_the_vocabulary(engine):
    load(engine, model := make_model(**SHAPE))
    tokenizer = make_tokenizer()
    response = [len(tokenizer), *tokenizer.encode("<"), VOCABULARY - 1]
    free = run(engine, response=response, max_tokens=40)
    assert (free.finish, len(free.ids)) == (FinishReason.LENGTH, 37)
    assert gap(model, free) < 1e-3
    # They have no text, so a stop string may span them.
    known = [token for token in free.ids[:8] if token < len(tokenizer)]
    stop = "<" + tokenizer.decode(known[:1])
    stopped = run(engine, response=response, max_tokens=40, stop_strings=(stop, "never met"))
    assert stopped.finish is FinishReason.STOP
    assert stopped.ids == free.ids[: free.ids.index(known[0]) + 1]


def test_prompts_that_do_not_fit_in_one_step_are_all_served(engine):
    load(engine, model := make_model(**SHAPE))
    prompts = [LONG_PROMPT[start:] for start in range(3)]
    jobs = [Job(request(prompt, temperature=TEMPERATURE)) for prompt in prompts]
    engine.scheduler.step(jobs)
    while not all(job.finish for job in jobs):
        engine.scheduler.step([])
    assert max(gap(model, job) for job in jobs) < 1e-3
    assert engine._engine.get_num_unfinished_requests() == 0  # its front end has let them go


def test_seeds_stop_ids_stop_strings_and_min_tokens_hold(engine):
    load(engine, make_model(**SHAPE))
    free = run(engine, seed=5).ids
    assert free == run(engine, seed=5).ids != run(engine, seed=6).ids
    stopped = run(engine, seed=5, stop_ids=frozenset({EOS, free[4]}))
    assert (stopped.finish, stopped.ids) == (FinishReason.STOP, free[: free.index(free[4]) + 1])
    assert len(run(engine, seed=5, stop_ids=frozenset(free[:5]), min_tokens=7).ids) > 7
    texts = [make_tokenizer().decode([token]) for token in free]
    place = next(n for n, text in enumerate(texts) if text.isascii() and text)
    assert run(engine, seed=5, stop_strings=(texts[place],)).ids == free[: place + 1]


def test_a_weight_that_vllm_does_not_get_is_an_error(engine):
    model = make_model(**SHAPE)
    with pytest.raises(RuntimeError, match=r"no value for 1 weights, as model\.norm\.weight"):
        load(engine, model, without="model.norm.weight")
    load(engine, model)


@pytest.mark.parametrize(
    ("max_requests", "args", "largest", "count"),
    [
        (256, {}, 512, 51),
        (2048, {}, 2048, 67),
        (1000, {"compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"}}, 1000, 59),
        (2048, {"max_num_batched_tokens": 2048}, 2048, 67),
        (2048, {"cudagraph_capture_sizes": [1, 64]}, 64, 2),
        (2048, {"max_cudagraph_capture_size": 16}, 16, 5),
        (2048, {"compilation_config": {"cudagraph_capture_sizes": [1, 64]}}, 64, 2),
        (2048, {"compilation_config": {"max_cudagraph_capture_size": 16}}, 16, 5),
        (2048, {"compilation_config": {"cudagraph_mode": "NONE"}}, 0, 0),
        (2048, {"performance_mode": "interactivity"}, 512, 76),
        (2048, {"enforce_eager": True}, 0, 0),
    ],
)
def test_vllms_config_takes_our_graph_sizes_or_the_users(
    max_requests, args, largest, count, engine, model_dir, monkeypatch
):
    from vllm import EngineArgs  # after `engine`, which sets its environment
    from vllm.platforms import current_platform

    platform = type(current_platform)
    monkeypatch.setattr(platform, "is_device_capability_family", lambda *_: False)  # no Blackwell
    if not ON_GPU:  # a CPU's platform turns graphs off
        monkeypatch.setattr(platform, "support_static_graph_mode", lambda *_: True)
        monkeypatch.setattr(platform, "check_and_update_config", lambda *_: None)
    model, config = c.Model(path=model_dir), c.VLLM(max_requests=max_requests, args=args)
    setup = EngineSetup(model, config, torch.float32, True, False, 320, has_temperature=True)
    arguments = EngineArgs(**engine_arguments(setup, find_model(model)))
    compilation = arguments.create_engine_config().compilation_config
    sizes = compilation.cudagraph_capture_sizes
    assert (compilation.max_cudagraph_capture_size, len(sizes)) == (largest, count)
    if not args:
        assert sizes == graph_sizes(largest)


@pytest.mark.skipif(ON_GPU, reason="on GPUs a whole run tests this")
def test_each_worker_loads_its_own_experts(tmp_path, monkeypatch):
    def heed_the_expert_map(worker):
        """The CPU kernel ignores it, and reads beyond the worker's own experts."""
        from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

        def apply(self, own=CPUUnquantizedExperts.apply, **arguments):
            local = arguments["expert_map"][arguments["topk_ids"].long()]
            weights = arguments["topk_weights"] * (local >= 0)
            own(self, **arguments | {"topk_ids": local.clamp(min=0), "topk_weights": weights})

        CPUUnquantizedExperts.apply = apply
        return [len(p) for n, p in worker.get_model().named_parameters() if "w2_weight" in n]

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    stored = c.Model(path=save_model(tmp_path, "qwen3_moe", **SHAPE))
    config = c.VLLM(max_requests=4, tensor_parallel=2, expert_parallel=2)
    setup = EngineSetup(stored, config, torch.float32, False, False, 320, has_temperature=True)
    engine = VllmBackend(setup, find_model(stored), "127.0.0.1")
    try:
        assert engine._engine.collective_rpc(heed_the_expert_map) == [[2, 2], [2, 2]]  # of 4
        model = make_model("qwen3_moe", seed=1, **SHAPE)
        engine.load(partial(_pairs, {n: p.detach() for n, p in model.named_parameters()}))
        assert gap(model, run(engine)) < 1e-3
    finally:
        engine._engine.engine_core.shutdown()


@pytest.mark.parametrize("quantization", ["int8", "fp8"])
def test_quantized_logprobs_follow_every_load(quantization, model_dir):
    with own_engine(model_dir, torch.bfloat16, quantization=quantization) as engine:
        assert attention_scales(engine) == {1.0}  # as when CUDA graphs are captured
        for seed in (1, 2):
            model, old = make_model(seed=seed, **SHAPE), make_model(seed=seed - 1, **SHAPE)
            load(engine, copy.deepcopy(model).bfloat16())
            job = run(engine, prompt=LONG_PROMPT[:20])
            assert gap(model, job) < 1.5 < 3 < gap(old, job)
        held = engine._engine.apply_model(lambda m: [name for name, _ in m.named_parameters()])[0]
        assert sum(name.endswith("weight_scale") for name in held) == 8
        assert attention_scales(engine) == {1.0}


@pytest.mark.parametrize("check", ["routes", "recurrent"])
def test_routes_and_recurrent_layers_are_right_after_each_load(check, tmp_path):
    if check == "recurrent" and not (ON_GPU or torch.cpu._is_avx512_bf16_supported()):
        pytest.skip("vLLM's CPU kernel for recurrent layers needs AVX-512 with bf16")
    extras, tests = Path(sys.prefix, "extras"), HELPERS
    paths = [ROOT, tests] if ON_GPU else [ROOT, tests, tests / "vllm_extras", extras]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    if check == "routes" and not ON_GPU:
        environment |= {"TRITON_INTERPRET": "1", "VLLM_USE_V2_MODEL_RUNNER": "1"}
    command = [sys.executable, tests / "vllm_extras/check.py", check, tmp_path]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]


def _pairs(weights, *_):
    return iter(weights.items())


@pytest.mark.parametrize(
    ("experts", "overrides"),
    [
        (None, [TWO, "schedule=disaggregated", "sampler.top_p=0.9", "checkpoint.every=2"]),
        (None, [TWO, "engine.tensor_parallel=2", "sampler.temperature=0.7"]),
        pytest.param(
            "qwen3_moe",
            [TWO, "engine.tensor_parallel=2", "engine.expert_parallel=2"],
            marks=pytest.mark.gpu(2),
        ),
        ("mixtral", []),
        ("glm4_moe", []),
        (None, ["model.lora.rank=4", "trainer.lr=0.03", "loss.kl_coef=0.1"]),
        (None, ["engine.quantization=int8"]),
    ],
    ids=[
        "disaggregated",
        "tensor_parallel",
        "expert_parallel",
        "mixtral",
        "glm4",
        "lora",
        "int8",
    ],
)
def test_a_run_keeps_vllm_in_step_with_the_trainer_and_makes_no_outside_call(
    experts, overrides, project
):
    if ON_GPU and TWO in overrides and torch.cuda.device_count() < 2:
        pytest.skip("needs 2 CUDA devices")
    if experts:
        model = save_model(Path("moe"), experts, intermediate_size=64, **SHAPE)
        overrides = [*overrides, f"model.path={model}"]
    judge_with("len(response) % 2 == 0")
    common = ["engine=vllm", "resources.device=auto", "model.dtype=float32", "judger.cut_off=judge"]
    command = [
        *LAUNCH,
        *common,
        "engine.memory_fraction=0.3",
        "resources.bucket_mb=0.1",
        *overrides,
    ]
    with launch(traced(command)) as run:
        run.wait_for("step 1/")
        run.check_listens_on_loopback_alone()
        assert run.finish() == 0, run.output + actor_logs()
        assert run.survivors() == []
    assert outside_addresses() == set()
    if resumes := "schedule=disaggregated" in overrides:
        shutil.rmtree("runs/tiny/checkpoints/step-3")
        with launch([*command, "steps=5"]) as run:
            assert run.finish() == 0, run.output + actor_logs()
        assert "replayed step 3" in run.output
    steps = checked_steps(
        tolerance=INT8_TOLERANCE if "engine.quantization=int8" in overrides else 1e-3
    )
    assert [row["engine/restarts"] for row in steps] == [0] * (5 if resumes else 3)
    assert max(row["mismatch/abs_mean"] for row in steps) > 1e-2  # so a skipped load would show
    assert Path("runs/tiny/hf/final/model.safetensors").exists()


def test_the_official_client_trains_through_vllm(project):
    Path("tiny.py").write_text(CONFIG + AGENT.replace("api_key, level", "api_key, level=1"))
    options = ["engine=vllm", "resources.device=auto", "model.dtype=float32", "evaluator=none"]
    with launch([*LAUNCH, *options, "engine.memory_fraction=0.3"]) as run:
        assert run.finish() == 0, run.output + actor_logs()
    trained = [sample for sample in lines("samples/step-*") if sample["fate"] == "trained"]
    used = sum(sample["parts"]["used"] for sample in trained)
    assert checked_steps(tolerance=1e-3)[-1]["tokens/trained"] == used
    assert {sample["turns"] for sample in trained} == {4}


def test_with_engine_args_vllm_reads_an_export_as_it_was_trained_and_keeps_statistics(
    model_dir, tmp_path
):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e6}
    source = find_model(c.Model(path=model_dir, config_overrides={"rope_parameters": rope}))
    export_base(describe_model(source, [20], torch.float32), None, 0, tmp_path)
    with own_engine(tmp_path, args={"load_format": "auto", "disable_log_stats": False}) as engine:
        job = run(engine, prompt=LONG_PROMPT)
        model_config, metrics = engine._engine.model_config, engine._engine.get_metrics()
    assert [m.value for m in metrics if m.name == "vllm:generation_tokens"] == [len(job.ids)]
    assert (
        gap(make_model(**SHAPE, rope_parameters=rope), job) < 1e-3 < gap(make_model(**SHAPE), job)
    )
    assert model_config.try_get_generation_config()["eos_token_id"] == [EOS, 20]

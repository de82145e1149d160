"""Whole runs through the command line, on a tiny real model."""

import json
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from project import CONFIG, CONFIGS, FATES, judge_with, lines, train
from tiny import EOS, save_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from xdapo.cli import run_command
from xdapo.model.source import ModelSource

pytestmark = pytest.mark.usefixtures("project")


def test_an_asynchronous_run_learns_and_accounts_for_every_token(capsys):
    assert (
        train("steps=10", "evaluator.every=4", "checkpoint.export_every=6", "trainer.lr=1e-3") == 0
    )
    start, *steps = lines("metrics.jsonl")
    assert [row["step"] for row in [start, *steps]] == list(range(11))
    assert [row["step"] for row in [start, *steps] if "eval/accuracy" in row] == [0, 4, 8, 10]
    assert steps[-1]["rollout/accuracy"] > steps[0]["rollout/accuracy"] + 0.25
    assert sum(row["rollout/resumed"] for row in steps) > 0
    assert max(row["staleness/max"] for row in steps) == 1
    assert max(row["mismatch/fresh_abs_mean"] or 0 for row in steps) < 1e-4
    assert max(row["mismatch/abs_mean"] for row in steps) > 1e-2  # stale tokens do differ
    for row in steps:
        assert (row["train/groups"], row["train/updates"]) == (4, 2)
        assert row["tokens/generated"] == sum(row[f"tokens/{f}"] for f in (*FATES, "pending"))

    samples = lines("samples/step-*")
    for fate in FATES:
        assert sum(s["tokens"] for s in samples if s["fate"] == fate) == steps[-1][f"tokens/{fate}"]
    assert not {s["problem_id"] for s in samples} & {
        s["problem_id"] for s in lines("samples/eval-*")
    }
    assert {path.name for path in Path("runs/tiny/hf").iterdir()} == {"best", "final", "step-6"}
    recorded = json.loads(Path("runs/tiny/config.json").read_text())
    assert (recorded["format_version"], recorded["experiment"]["steps"]) == (3, 10)
    out, err = capsys.readouterr()
    assert (out, "\x1b" in err) == ("", False)
    assert "override: data.train=data.jsonl (from DATA_PATH)" in err
    assert "step 10/10" in err


@pytest.mark.parametrize("name", ["llama", "qwen3_5_recurrent"])
def test_plain_transformers_gets_the_last_evaluation_from_the_export(name, tmp_path):
    judge_with("len(response) % 2 == 0")
    small = ["steps=1", "data.holdout=6", "sampler.prompts=2", "judger.cut_off=judge"]
    assert train(f"model.path={save_model(tmp_path / name, name)}", *small) == 0
    model = AutoModelForCausalLM.from_pretrained("runs/tiny/hf/final")
    tokenizer = AutoTokenizer.from_pretrained("runs/tiny/hf/final")
    for sample in lines("samples/eval-000001.jsonl"):
        messages = [{"role": "user", "content": sample["problem"]}]
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        output = model.generate(**prompt, max_new_tokens=24)[0, prompt["input_ids"].shape[1] :]
        assert tokenizer.decode(output[output != EOS]) == sample["response"]


def test_a_bf16_run_exports_its_fp32_master_weights(tmp_path):
    source = save_model(tmp_path / "bf16", dtype=torch.bfloat16)
    assert train(f"model.path={source}", "model.dtype=bfloat16", "trainer.lr=1e-6", "steps=2") == 0
    before, after = (
        AutoModelForCausalLM.from_pretrained(p) for p in (source, "runs/tiny/hf/final")
    )
    assert after.dtype == torch.float32
    assert 1e-6 < (after.model.norm.weight - before.model.norm.weight).abs().max() < 1e-5


@pytest.mark.gpu
def test_a_run_on_cuda_computes_in_bf16_on_the_fast_paths(capsys):
    assert train("resources.device=cuda") == 0
    err = capsys.readouterr().err
    assert "on cuda in bfloat16" in err
    assert "one sequence at a time" not in err
    assert max(row.get("mismatch/fresh_abs_mean") or 0 for row in lines("metrics.jsonl")) < 0.1


def test_one_seed_gives_the_same_rollouts_and_another_gives_others():
    responses = []
    for folder, seed in (("a", 1), ("b", 1), ("c", 2)):
        assert (
            train(f"work_dir={folder}", f"seed={seed}", "schedule=synchronous", "filter=none") == 0
        )
        responses.append(
            sorted((s["group"], s["response"]) for s in lines("samples/step-*", folder))
        )
    assert responses[0] == responses[1] != responses[2]
    held_out = [[s["problem_id"] for s in lines("samples/eval-000000.jsonl", f)] for f in "ac"]
    assert held_out[0] == held_out[1]


@pytest.mark.parametrize("setting", ["sampler.temperature=0.6", "sampler.top_p=0.8"])
def test_engine_and_trainer_agree_whatever_the_sampling_or_generation_config(setting, model_dir):
    shutil.copytree(model_dir, "own")
    meddling = {"top_k": 1, "repetition_penalty": 9.0, "eos_token_id": [EOS, 20]}
    Path("own/generation_config.json").write_text(json.dumps(meddling))
    assert train("model.path=own", setting, "steps=1", "trainer.updates=1", "evaluator=none") == 0
    [row] = lines("metrics.jsonl")
    assert row["mismatch/fresh_abs_mean"] < 1e-4
    assert row["train/clip_fraction"] == row["train/tis_capped_fraction"] == 0
    exported = json.loads(Path("runs/tiny/hf/final/generation_config.json").read_text())
    assert exported.items() >= meddling.items()
    second_stop = AutoTokenizer.from_pretrained("own").decode([20])
    assert not any(second_stop in sample["response"] for sample in lines("samples/*"))


def test_a_config_override_changes_one_key_of_a_dict():
    assert train("model.config_overrides.rope_parameters.rope_theta=500", "steps=1") == 0
    exported = json.loads(Path("runs/tiny/hf/final/config.json").read_text())
    assert exported["rope_parameters"] == {"rope_type": "default", "rope_theta": 500}


def test_epochs_train_on_every_problem_and_end_with_an_evaluation():
    assert train("epochs=1", "filter=none", "sampler.prompts=25", "evaluator.every=none") == 0
    start, *steps = lines("metrics.jsonl")
    assert [row["train/groups"] for row in steps] == [25, 25, 25, 9]
    assert ["eval/accuracy" in row for row in [start, *steps]] == [True, False, False, False, True]
    assert steps[-1]["tokens/pending"] == 0


@pytest.mark.parametrize("name", ["dapo_math_async", "grpo_math_sync", "dapo_math_one_gpu"])
def test_the_shipped_configs_train(name, capsys):
    Path("data.jsonl").write_text(
        "\n".join(f'{{"question": "{n}?", "answer": {n % 9}}}' for n in range(40))
    )
    assert train("steps=2", "sampler.temperature=1", config=CONFIGS / f"{name}.py") == 0
    assert capsys.readouterr().err.startswith(f"{name}: small size, because")
    assert all(row["train/grad_norm"] > 0 for row in lines("metrics.jsonl", f"runs/{name}")[1:])


def test_init_writes_a_config_that_runs_and_overwrites_nothing():
    assert run_command(["init", "new/my run.py"]) == 0
    assert run_command(["init", "tiny.py"]) == 2
    assert Path("tiny.py").read_text() == CONFIG
    assert len(Path("new/my run.py").read_text().splitlines()) < 25
    short = ["steps=1", "filter=none", "data.max_prompt_tokens=128", "overlong.buffer_tokens=60"]
    assert train(*short, config="new/my run.py") == 0
    assert Path("runs/my_run/hf/final/config.json").exists()


def test_init_names_the_file_that_it_wrote():
    assert run_command(["init", name := "dapo_math_async_v2.py"]) == 0
    assert f"xdapo.launch {name}" in Path(name).read_text()


def test_data_prints_problems_as_training_sees_them(capsys):
    assert run_command(["data", "data.jsonl", "--config", "tiny.py"]) == 0
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert (len(rows), rows[0]["answer"]) == (100, "1")
    assert rows[0]["prompt"] == "[user]What is 0 + 1?<eos>[assistant]"


def test_check_reports_the_plan_and_loads_no_weights(capsys, monkeypatch):
    monkeypatch.delattr(ModelSource, "load_weights")
    assert run_command(["check", "tiny.py", "--json", "--download", "data.holdout=10"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["train_problems"], report["eval_problems"], report["ranks"]) == (90, 10, 1)
    assert run_command(["check", "tiny.py", "data.train=absent.jsonl"]) == 2
    assert not Path("runs").exists()


def test_one_device_imports_neither_ray_nor_vllm():
    run = "status = run_command(['train', 'tiny.py', 'steps=1', 'evaluator=none'])"
    check = "sys.exit(status or 'ray' in sys.modules or 'vllm' in sys.modules)"
    script = f"import sys; from xdapo.cli import run_command; {run}; {check}"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("sampler.promts=4", "unknown field 'promts'; did you mean 'prompts'?"),
        ("trainr.lr=1", "did you mean 'trainer'?"),
        ("steps", "write key=value"),
        ("steps=many", "steps: Input should be a valid integer"),
        ("steps.more=1", "steps has no fields"),
        ("seed={[]:1}", "seed: Input should be a valid integer"),
        ("schedule.kind=other", "unknown kind 'other'"),
        ("engine=other", "unknown kind 'other'"),
        ("sampler=none", "sampler is a section"),
        ("sampler.samples=1", "sampler.samples"),
        ("sampler.temperature=0", "sampler.temperature"),
        ("trainer.lr=nan", "trainer.lr"),
        ("trainer.updates=5", "trainer.updates (5) exceeds sampler.prompts (4)"),
        ("trainer.pack_tokens=80", "trainer.pack_tokens (80) cannot hold"),
        ("overlong.buffer_tokens=25", "exceeds sampler.max_tokens (24)"),
        ("resources.workers_per_node=9999", "but this machine has only"),
        ("resources.nodes=2", "RAY_ADDRESS names no cluster"),
        ("schedule=disaggregated", "at least 1 more to generate, but resources has 1"),
        ("trainer.sequence_parallel=2", "must divide the 1 devices that train"),
        ("engine.tensor_parallel=2", "unknown field 'tensor_parallel'"),
        ("trainer.offload=true", "trainer.offload needs a GPU"),
        ("model.config_overrides.max_position_embeddings=80", "context of 80 tokens"),
        ("model.config_overrides.hiden_size=8", "did you mean 'hidden_size'?"),
        ("data.max_prompt_tokens=5", "every prompt is longer than data.max_prompt_tokens (5)"),
        ("sampler.stop=999", "beyond the model's vocabulary"),
        ("data.train=absent.jsonl", "no data file at absent.jsonl"),
        ("data.eval=absent.jsonl", "no data file at absent.jsonl"),
        ("data.eval=data.jsonl", "also an evaluation problem"),
        ("data.train=none", "set DATA_PATH"),
        ("data.chat_template=absent.jinja", "absent.jinja"),
        ("model.path=./absent", "no model folder at ./absent"),
        ("model.path=.", "has no config.json"),
        ("model.path=none", "set MODEL_PATH"),
        ("work_dir=tiny.py", "is a file"),
    ],
)
def test_bad_input_exits_with_2_and_its_cause_before_any_weights_load(
    override, cause, capsys, monkeypatch
):
    monkeypatch.delattr(ModelSource, "load_weights")
    assert train(override) == 2
    assert cause in capsys.readouterr().err.splitlines()[-1]
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("lost", "cause"), [("*.safetensors", "holds no weights"), ("tokenizer*", "tokenizer")]
)
def test_an_incomplete_model_folder_exits_with_2(lost, cause, model_dir, capsys):
    shutil.copytree(model_dir, "own", ignore=shutil.ignore_patterns(lost))
    assert train("model.path=own") == 2
    assert cause in capsys.readouterr().err.splitlines()[-1]


def test_a_model_that_the_hub_cannot_give_exits_with_2_and_no_traceback(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    command = [sys.executable, "-m", "xdapo.launch", "tiny.py", "model.path=nobody/nothing"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert "nobody/nothing (no such folder" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("expression", "overrides", "status", "cause"),
    [
        ("False", ["filter.max_batches=2"], 1, "too little learning signal: 0 of 8 groups"),
        ("False", ["epochs=1"], 1, "the data ended before the first update"),
        ("False", ["filter=none", "overlong=none"], 1, "the run made no update"),
        ("1 / 0", [], 1, "first with ZeroDivisionError"),
        ("0.5", ["filter.metric=style"], 2, "Set filter.metric"),
    ],
)
def test_a_run_that_cannot_learn_says_why_and_exports_nothing(
    expression, overrides, status, cause, capsys
):
    judge_with(expression)
    assert train(*overrides) == status
    assert cause in capsys.readouterr().err
    assert not Path("runs/tiny/hf").exists()


def test_a_judgers_rare_errors_are_counted_as_failed_tokens():
    judge_with('1 / (len(response) != 3) and response[:1] in tuple("01234")')
    assert train("judger.max_error_rate=0.5") == 0
    failed = [s for s in lines("samples/step-*") if s["error"]]
    assert {(s["fate"], s["correct"]) for s in failed} == {("failed", None)}
    assert lines("metrics.jsonl")[-1]["tokens/failed"] >= sum(s["tokens"] for s in failed) > 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_saves_exits_with_75_and_leaves_no_process(number):
    # With every answer sent to algebra, the judger starts a process of its own.
    algebra = "import xdapo.judge.math.judger as j\nj.compare_plainly = lambda *_: None"
    Path("tiny.py").write_text(CONFIG + algebra)
    overrides = ["steps=100000", "filter=none", "judger=math", "judger.extract=last_number"]
    command = [sys.executable, "-m", "xdapo.launch", "tiny.py", *overrides, "judger.workers=1"]
    heeding = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)  # even under nohup
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, preexec_fn=heeding
    ) as process:
        try:
            next(line for line in process.stderr if line.startswith("step 3/"))
            children = psutil.Process(process.pid).children()
            process.stderr.close()  # as when Ctrl-C ends `tee` too
            process.send_signal(number)
            assert process.wait(timeout=60) == 75
        finally:
            process.kill()
    assert children
    assert not any(child.is_running() for child in children)
    assert AutoModelForCausalLM.from_pretrained("runs/tiny/hf/stopped").dtype == torch.float32
    Path("tiny.py").write_text(CONFIG)
    last = lines("metrics.jsonl")[-1]["step"]
    assert train(*overrides, f"steps={last + 2}") == 0
    assert [row["step"] for row in lines("metrics.jsonl")] == list(range(last + 3))

"""Distillation: its gradient against the reference, and whole runs. test_ranks.py has ranks."""

import copy
import json
import re
import shutil
from pathlib import Path

import pytest
import reference
import torch
import training
from loss_cases import LOSSES
from project import AGENT, CONFIG, GAME, lines, train, weights
from tiny import VOCABULARY, make_model, make_teacher, make_tokenizer, save_teacher
from training import batch, episodes, experiment

from xdapo import config as c
from xdapo.cli import run_command
from xdapo.model.backbone import decoder_layers
from xdapo.model.lora import add_adapters
from xdapo.model.source import ModelSource

ALONE = ["teacher.path=teacher", "judger=none", "overlong=none", "sampler.samples=1"]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return c.Teacher(path=save_teacher(tmp_path_factory.mktemp("teacher")), coef=0.4)


@pytest.fixture
def with_teacher(project, teacher):
    shutil.copytree(teacher.path, "teacher")


@pytest.mark.parametrize("name", ["dapo", *LOSSES])
@pytest.mark.parametrize("make_groups", [batch, episodes])
def test_each_loss_matches_the_reference_beside_rewards(name, make_groups, teacher):
    start = make_model()
    config = experiment(LOSSES.get(name), teacher=teacher, updates=2, pack_tokens=64)
    groups = make_groups(start)
    _, metrics, updates = training.train(start, config, groups)
    reference.check_updates(start, groups, config, updates, metrics, 2e-5, start, make_teacher())


@pytest.mark.parametrize("name", ["qwen2", "qwen3_moe", "gemma2_soft_caps", "qwen3_5_recurrent"])
@pytest.mark.parametrize("offload", [False, True])
def test_a_teacher_of_any_architecture_teaches_a_lora_student(name, offload, tmp_path):
    changes = {"num_hidden_layers": 2}
    section = c.Teacher(path=save_teacher(tmp_path, name, **changes), offload=offload)
    start, config = make_model("qwen3"), experiment(teacher=section, passes=2)
    groups, taught = batch(start), make_teacher(name, **changes)
    add_adapters(start, c.LoRA(rank=3), seed=0)
    _, metrics, updates = training.train(start, config, groups)
    reference.check_updates(start, groups, config, updates, metrics, 2e-5, teacher=taught)
    with torch.no_grad():
        ours, its = (reference.padded_scores(m, reference.rows_of(groups)) for m in (start, taught))
    gaps = torch.cat([a[0] - b[0] for a, b in zip(ours, its, strict=True)])
    assert metrics["train/teacher_kl"] == pytest.approx(gaps.mean().item(), abs=1e-4)
    assert metrics["train/forward_tokens"] == metrics["train/tokens"] / 2


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_offloaded_teacher_has_one_layer_on_the_device_at_a_time(device, teacher):
    start, config = make_model(), experiment(teacher=teacher.replace(offload=True))
    groups = batch(start)
    worker = training.make_worker(copy.deepcopy(start), config, device=torch.device(device))
    layers = decoder_layers(worker._frozen_models["teacher"])
    homes, away = [layer.mlp.up_proj.weight.data_ptr() for layer in layers], []

    def note(*_):
        places = (layer.mlp.up_proj.weight.data_ptr() for layer in layers)
        away.append([place != home for place, home in zip(places, homes, strict=True)])

    for layer in layers:
        layer.mlp.register_forward_hook(note)
    metrics = training.take_step(worker, config, groups, lr=1e-3)
    note()
    assert away == [*torch.eye(3, dtype=torch.bool).tolist(), [False] * 3]
    expected, _ = training.expected_gradient(
        start, config, groups, teacher=make_teacher(), coef=0.4
    )
    assert metrics["train/grad_norm"] == pytest.approx(expected.norm().item(), rel=1e-3)


def test_padding_that_only_the_student_has_counts_as_the_teachers_last_id(tmp_path):
    size = VOCABULARY - 20
    config = experiment(teacher=c.Teacher(path=save_teacher(tmp_path, vocab_size=size)))
    groups = batch(start := make_model())
    _, metrics, _ = training.train(start, config, groups)
    rows = reference.rows_of(copy.deepcopy(groups))
    assert any(rollout.ids.max() >= size for _, rollout in rows)
    with torch.no_grad():
        ours = reference.padded_scores(start, rows)
        for prompt, rollout in rows:
            prompt[prompt >= size] = rollout.ids[rollout.ids >= size] = size - 1
        its = reference.padded_scores(make_teacher(vocab_size=size), rows)
    gaps = torch.cat([a[0] - b[0] for a, b in zip(ours, its, strict=True)])
    assert metrics["train/teacher_kl"] == pytest.approx(gaps.mean().item(), abs=1e-4)


def test_a_teacher_alone_trains_on_bare_prompts_with_stale_rollouts(with_teacher, capsys):
    Path("data.jsonl").write_text("".join(f'{{"prompt": "Tell of {n}"}}\n' for n in range(60)))
    assert (
        train(*ALONE, "steps=24", "sampler.prompts=16", "trainer.lr=0.02", "evaluator.every=24")
        == 0
    )
    first, *steps = lines("metrics.jsonl")
    kl = [row["train/teacher_kl"] for row in steps]
    assert sum(kl[-4:]) < 0.85 * sum(kl[:4])
    assert steps[-1]["tokens/filtered"] == 0 and any(row["staleness/max"] for row in steps)
    assert first["eval/reward"] is None and steps[-1]["rollout/reward"] is None
    assert [path.name for path in Path("runs/tiny/hf").iterdir()] == ["final"]
    notices = capsys.readouterr().err
    assert "teacher KL" in notices and "cut off at the limit" in notices
    assert "set overlong.buffer_tokens" not in notices


def test_a_conversation_that_ends_in_its_reply_is_asked_without_it(with_teacher):
    turns = [[("user", f"Tell of {n}"), ("assistant", "Long ago")] for n in range(10, 40)]
    rows = [{"messages": [{"role": r, "content": text} for r, text in row]} for row in turns]
    Path("data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert train(*ALONE, "steps=1", "evaluator=none") == 0
    assert lines("metrics.jsonl")[0]["rollout/prompt_tokens"] == len("[user]Tell of 10?[assistant]")


@pytest.mark.parametrize("part", [GAME, AGENT], ids=["environment", "agent"])
def test_episodes_have_both_a_reward_and_a_teacher(part, with_teacher):
    Path("tiny.py").write_text(CONFIG + part)
    Path("data.jsonl").write_text("".join(f'{{"level": {n}}}\n' for n in range(30)))
    assert train("teacher.path=teacher", "steps=1", "evaluator=none") == 0
    [row] = lines("metrics.jsonl")
    assert row["train/teacher_kl"] > 0 and row["rollout/reward"] is not None


def test_partial_rollouts_are_distilled_beside_a_judger(with_teacher):
    assert train("teacher.path=teacher", "teacher.coef=0.1", "steps=5", "evaluator=none") == 0
    assert any(row["rollout/resumed"] and row["train/teacher_kl"] for row in lines("metrics.jsonl"))


def test_a_resume_and_a_replay_end_where_an_unbroken_run_does(with_teacher, capsys):
    options = [*ALONE, "schedule=synchronous", "evaluator=none", "checkpoint.every=2"]
    assert train(*options, "steps=5", "work_dir=unbroken") == 0
    assert train(*options, "steps=3") == 0
    shutil.rmtree("runs/tiny/checkpoints/step-3")
    assert train(*options, "steps=5", "teacher.coef=2") == 2
    assert "teacher.coef" in capsys.readouterr().err
    assert train(*options, "steps=5", "teacher.offload=true") == 0
    assert "replayed step 3" in capsys.readouterr().err
    assert (weights("runs/tiny/hf/final") - weights("unbroken/hf/final")).abs().max() < 1e-6


def test_an_evaluation_needs_no_teacher(project):
    assert run_command(["eval", "tiny.py", "teacher.path=./absent"]) == 0


def test_the_filter_is_off_only_while_there_is_no_reward(teacher):
    alone = c.Experiment(name="x", steps=1, teacher=teacher, judger=None)
    assert alone.applied_filter is None
    assert alone.replace(judger=c.MathJudger()).applied_filter == c.DynamicSampling()
    assert alone.replace(agent=c.Agent(function=print)).applied_filter == c.DynamicSampling()


def test_answers_that_nothing_reads_drop_no_prompt(with_teacher, capsys):
    for name in "ab":
        rows = ({"question": f"Tell of {n % 9}", "answer": f"{name}{n}"} for n in range(18))
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = [*ALONE, "evaluator=none", "data.train=['a.jsonl','b.jsonl']"]
    assert run_command(["check", "tiny.py", "--json", *options]) == 0
    assert json.loads(capsys.readouterr().out)["train_problems"] == 9


def test_a_teacher_that_ends_its_responses_otherwise_is_warned_of(with_teacher, capsys):
    tokenizer = make_tokenizer()
    tokenizer.eos_token = "ab"
    tokenizer.save_pretrained("teacher")
    for stop, warns in ([], True), (["sampler.stop=[257]"], False):
        assert run_command(["check", "tiny.py", *ALONE, *stop]) == 0
        assert ("ends its responses with 'ab'" in capsys.readouterr().err) == warns


def with_another_token(folder):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<think>"])
    tokenizer.save_pretrained(folder)


def with_another_split(folder):
    saved = json.loads((path := Path(folder, "tokenizer.json")).read_text())
    path.write_text(json.dumps(saved | {"normalizer": {"type": "Lowercase"}}))


@pytest.mark.parametrize(
    ("changes", "edit", "overrides", "cause"),
    [
        ({}, with_another_token, "", "'<think>' has id 258 there, and no id in the model's"),
        ({}, with_another_split, "", "splits the same text into other tokens"),
        ({}, shutil.rmtree, "teacher.path=./teacher", "teacher.path: no model folder"),
        ({"max_position_embeddings": 32}, None, "", "teacher reads at most 32 tokens"),
        (
            {"num_attention_heads": 1, "num_key_value_heads": 1},
            None,
            "resources.workers_per_node=2 trainer.sequence_parallel=2",
            "must divide the teacher's 1 attention heads",
        ),
        ({}, None, "sampler.samples=1", "at least 2.* a teacher and judger=None"),
        ({}, None, "teacher.coef=0", "greater than 0"),
        ({}, None, "judger=none", "overlong.buffer_tokens needs rewards"),
        ({}, None, "judger=none overlong=none filter.rest=true", "filter needs rewards"),
        ({}, None, "judger=none overlong=none curriculum={}", "difficulty stated"),
    ],
)
def test_what_cannot_work_is_refused_before_any_weights_load(
    changes, edit, overrides, cause, project, monkeypatch, capsys
):
    save_teacher("teacher", "llama", **changes)
    if edit:
        edit("teacher")
    monkeypatch.delattr(ModelSource, "load_weights")
    assert train("teacher.path=teacher", *overrides.split()) == 2
    assert re.search(cause, " ".join(capsys.readouterr().err.split()))

"""The gradient under FSDP2 and sequence parallelism (sp), against helpers/reference.py."""

import copy
import os
import pickle
import subprocess
import sys
from itertools import pairwise

import pytest
import reference
import torch
from adapters import merged_by_peft
from experts import add_routes, with_shifted_routers
from loss_cases import LOSSES
from paths import HELPERS
from tiny import make_group, make_model, make_teacher, save_teacher
from training import batch, episodes, experiment

from xdapo import config as c
from xdapo.model.lora import add_adapters


def case(ranks, model="llama", pick=lambda groups: groups, changes=None, **trainer):
    """The llama has tied embeddings."""
    dtype, changes = trainer.pop("dtype", torch.float32), changes or {}
    groups = pick(batch(make_model(model, **changes)))
    if trainer.get("routing_replay"):
        add_routes(groups, with_shifted_routers(make_model(model)))
    return {
        "lora": trainer.pop("lora", None),
        "kernels": trainer.pop("kernels", "auto"),
        "fails_on": trainer.pop("fails_on", None),  # the rank whose kernels fail their checks
        "loads_whole": trainer.pop("loads_whole", False),
        "ranks": ranks,
        "model": model,
        "changes": changes,
        "config": experiment(**({"pack_tokens": 64} | trainer)),
        "groups": groups,
        "dtype": dtype,
        "lr": 0.01,
    }


def one_response_with_a_gradient(groups):
    first = groups[0]
    return [make_group([first.rollouts[1], first.rollouts[0]], 0, first.problem.prompt)]


def only_cut_off(groups):
    return [make_group([groups[0].rollouts[1]] * 2, 0, groups[0].problem.prompt)]


def as_episodes(groups):
    return episodes(make_model())


def teacher(name="mistral", **fields):
    """Its path is the name of its architecture, until `run_on_ranks` has saved it."""
    return c.Teacher(path=name, coef=0.4, **fields)


LONE = {"pick": one_response_with_a_gradient, "overlong": c.Overlong(filter=True)}
EXACT = {
    "one_rank": case(1),
    "two_ranks": case(2),
    "two_ranks_untied_with_biases": case(2, "qwen2", pack_tokens=32768),
    "two_ranks_one_empty": case(2, **LONE),
    "two_ranks_from_rank_0": case(2, "glm4_moe", loads_whole=True),
    "experts_fewer_than_fill_three_ranks": case(3, "mixtral"),
    "two_ranks_fallback": case(2, "gemma2_soft_caps"),
    "two_ranks_recurrent": case(2, "qwen3_5_recurrent"),
    "two_ranks_failed_probe": case(
        2, "gemma2_soft_caps", changes={"final_logit_softcapping": None}
    ),
    "two_ranks_several_updates": case(2, updates=4, passes=2),  # one update has no advantage
    "three_ranks_uneven_shards": case(3, loss=c.PolicyLoss(type="grpo")),
    "sp_of_two": case(2, sequence_parallel=2),
    "sp_of_two_sliding": case(2, "qwen3_mixed_sliding", sequence_parallel=2, pack_tokens=999),
    "sp_of_two_eager": case(2, sequence_parallel=2, loss=c.PolicyLoss(mode="eager"), **LONE),
    "sp_with_a_failed_kernel": case(2, sequence_parallel=2, checkpointed_layers=0, fails_on=1),
    "two_sp_groups": case(4, sequence_parallel=2, activation_checkpointing=False),
    "two_sp_groups_one_empty": case(4, sequence_parallel=2, **LONE),
    "sp_larger_than_its_key_heads": case(4, sequence_parallel=4),
    "experts_one_rank_empty": case(2, "glm4_moe", **LONE),
    "experts_sp_of_two": case(2, "qwen3_moe", sequence_parallel=2),
    "episodes_one_rank": case(1, pick=as_episodes),
    "episodes_two_ranks": case(2, pick=as_episodes, loss=c.PolicyLoss(type="grpo"), updates=2),
    "episodes_with_sp": case(2, pick=as_episodes, loss=LOSSES["everything"], sequence_parallel=2),
    "offloaded": case(2, offload=True),
    **{name: case(2, loss=loss, updates=2) for name, loss in LOSSES.items()},
    "critic_one_rank_empty": case(2, loss=LOSSES["critic"], **LONE),
    "everything_with_sp": case(2, loss=LOSSES["everything"], sequence_parallel=2, passes=2),
    "gspo_with_sp": case(2, loss=LOSSES["gspo"], sequence_parallel=2, passes=2),
    "lora": case(2, lora=c.LoRA(rank=3), loss=LOSSES["everything"], updates=2),
    "teacher_one_rank": case(1, teacher=teacher()),
    "teacher_two_ranks": case(2, teacher=teacher(), updates=2),
    "teacher_one_rank_empty": case(2, teacher=teacher(), **LONE),
    "teacher_offloaded": case(2, teacher=teacher("llama", offload=True)),
    "teacher_on_the_fallback": case(2, teacher=teacher("gemma2_soft_caps")),
    "teacher_with_sp": case(2, teacher=teacher("qwen3_moe"), sequence_parallel=2),
    "teacher_lora": case(2, teacher=teacher(), lora=c.LoRA(rank=3), loss=LOSSES["everything"]),
    "teacher_episodes": case(2, teacher=teacher(), pick=as_episodes),
    "replay": case(2, "qwen3_moe", routing_replay=True, updates=2),
    "replay_one_rank_empty": case(2, "qwen3_moe", routing_replay=True, **LONE),
    "replay_with_sp": case(2, "qwen3_moe", routing_replay=True, sequence_parallel=2),
}
OTHER = {
    "all_masked": case(2, pick=only_cut_off, overlong=c.Overlong(filter=True)),
    "bf16": case(2, dtype=torch.bfloat16, sequence_parallel=2),
    "bf16_lora": case(2, dtype=torch.bfloat16, lora=c.LoRA(), loss=LOSSES["everything"]),
}
CHAIN = ["one_rank", "offloaded", "three_ranks_uneven_shards", "two_sp_groups"]
for name in CHAIN:
    EXACT[name]["saves"] = True
ON_GPUS = [
    "two_ranks",
    "two_ranks_one_empty",
    "sp_of_two",
    "offloaded",
    "bf16",
    "teacher_offloaded",
]


def with_saved_teacher(case, folder):
    if not (section := case["config"].teacher):
        return case
    path = save_teacher(folder / f"teacher-{section.path}", section.path)
    return case | {"config": case["config"].replace(teacher=section.replace(path=path))}


def run_on_ranks(cases, device, folder):
    cases = {name: with_saved_teacher(case, folder) for name, case in cases.items()}
    (folder / "cases").write_bytes(pickle.dumps((cases, device)))
    command = [sys.executable, HELPERS / "on_ranks.py", folder / "cases", folder]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    errors = subprocess.run(command, env=environment, capture_output=True, text=True).stderr

    def result(name):
        assert (folder / name).exists(), errors[:6000]
        return pickle.loads((folder / name).read_bytes())

    return result


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return run_on_ranks(EXACT | OTHER, "cpu", tmp_path_factory.mktemp("ranks"))


def check_gradients(case, result, tolerance):
    config, start = case["config"], make_model(case["model"], **case["changes"])
    frozen = copy.deepcopy(start)
    if case["lora"]:
        add_adapters(start, case["lora"], seed=0)
    if config.trainer.routing_replay:
        start = with_shifted_routers(start)
    taught = config.teacher and make_teacher(config.teacher.path)
    reference.check_updates(
        start,
        case["groups"],
        config,
        result["updates"],
        result["metrics"],
        tolerance,
        frozen,
        taught,
    )
    torch.nn.utils.vector_to_parameters(result["weights"], reference.trained(start))
    if case["lora"]:
        start = merged_by_peft(start)
    assert torch.allclose(
        result["exported"], reference.flat(start.parameters()), 0, 1e-6 * bool(case["lora"])
    )


@pytest.mark.parametrize("name", EXACT)
def test_gradient_norm_and_loss_are_the_references_on_any_ranks(name, result):
    check_gradients(EXACT[name], result(name), 1e-5)
    assert "empty" not in name or result(name)["packs"] == [[1], [0]]


def test_metrics_and_the_update_do_not_depend_on_the_ranks(result):
    alone = result("one_rank")
    for name in ("two_ranks", "sp_of_two", "two_sp_groups", "offloaded"):
        varying = ("train/packs", "train/tokens", "time/", "perf/")
        packs = {k: v for k, v in result(name)["metrics"].items() if k.startswith(varying)}
        assert result(name)["metrics"] == pytest.approx(alone["metrics"] | packs, abs=1e-5)
        assert reference.relative_error(result(name)["weights"], alone["weights"]) < 1e-4


def test_weights_and_moments_are_restored_exactly_on_another_number_of_ranks(result):
    for before, after in pairwise(result(name)["saved_and_restored"] for name in CHAIN):
        assert after[1].equal(before[0]) and not after[0].equal(before[0])


def test_a_rank_holds_only_its_shard(result):
    assert result("two_sp_groups")["held"] * 4 == result("one_rank")["held"]
    whole = 4 * make_teacher().num_parameters()
    assert result("teacher_one_rank")["teacher_held"] == whole
    assert result("teacher_two_ranks")["teacher_held"] == whole / 2


def test_a_batch_that_is_all_masked_is_skipped_on_every_rank(result):
    assert result("all_masked")["updates"] == []
    assert result("all_masked")["metrics"]["train/skipped_updates"] == 1


def test_bf16_compute_is_near_the_reference_and_keeps_fp32_masters(result):
    check_gradients(OTHER["bf16"], result("bf16"), 0.1)
    assert not result("bf16")["weights"].bfloat16().float().equal(result("bf16")["weights"])


def test_lora_holds_a_bf16_base_under_fp32_adapters(result):
    case, ours = OTHER["bf16_lora"], result("bf16_lora")
    assert ours["dtypes"] == {(False, torch.bfloat16), (True, torch.float32)}
    add_adapters(start := make_model().bfloat16(), case["lora"], seed=0)
    frozen = make_model().bfloat16().float()
    reference.check_updates(
        start.float(), case["groups"], case["config"], ours["updates"], ours["metrics"], 0.1, frozen
    )


@pytest.mark.kernels
@pytest.mark.skipif(torch.cuda.is_available(), reason="there, the test under NCCL has the kernels")
def test_gradients_through_the_fused_kernels_are_the_references(tmp_path):
    cases = {
        "sp": case(2, "qwen3_moe", routing_replay=True, sequence_parallel=2, kernels="fused"),
        "lora": case(2, lora=c.LoRA(rank=3), updates=2, kernels="fused"),
    }
    result = run_on_ranks(cases, "cpu", tmp_path)
    for name in cases:
        assert result(name)["kernels"] > {"head", "rms_norm", "rotary"}
        check_gradients(cases[name], result(name), 1e-4)


@pytest.mark.gpu(2)
def test_gradients_under_nccl_are_the_references(tmp_path):
    cases = {name: (EXACT | OTHER)[name] for name in ON_GPUS}
    result = run_on_ranks(cases, "cuda", tmp_path)
    for name in cases:
        check_gradients(cases[name], result(name), 0.1 if name == "bf16" else 1e-4)

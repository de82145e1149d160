"""`xdapo export`, `xdapo eval` of a checkpoint, and what an export takes over from its run."""

import json
import os
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from paths import TESTS
from project import lines, train, weights
from safetensors.torch import load_file, save_file
from tiny import EOS, save_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from xdapo.checkpoint.checkpoints import read_state, write_state
from xdapo.cli import run_command
from xdapo.trainer import export as export_module
from xdapo.utils.disk import file_checksum

pytestmark = pytest.mark.usefixtures("project")

RUN = Path("runs/tiny")
LAST = RUN / "checkpoints/step-1"
QUICK = ["steps=1", "schedule=synchronous", "sampler.prompts=2", "data.holdout=4", "filter=none"]
TEMPLATE = "\n{% for m in messages %}{{ greeting }}<{{ m.content }}>{% endfor %}"


def export(*arguments):
    return run_command(["export", *map(str, arguments)])


def state(folder):
    return AutoModelForCausalLM.from_pretrained(folder).state_dict()


def check_same_model(folder, expected):
    torch.testing.assert_close(state(folder), state(expected), atol=0, rtol=0)
    for path in Path(expected).glob("*.j*"):
        assert Path(folder, path.name).read_text() == path.read_text()


def split_between_ranks(checkpoint, ranks):
    """Cuts the weights as FSDP does, where a late rank may have no row of a tensor."""
    header, groups = read_state(checkpoint)
    whole = load_file(checkpoint / "weights-00000.safetensors")
    parts = {name: tensor.clone().chunk(ranks) for name, tensor in whole.items()}
    for rank in range(ranks):
        file = checkpoint / f"weights-{rank:05d}.safetensors"
        save_file({name: rows[rank] for name, rows in parts.items() if rank < len(rows)}, file)
        header["files"][file.name] = file_checksum(file)
    header["trainer"]["ranks"] = ranks
    write_state(checkpoint, header, groups)


def as_an_earlier_release_wrote_it(checkpoint):
    header, groups = read_state(checkpoint)
    del header["model"]
    if header["files"].pop("buffers.safetensors", None):
        (checkpoint / "buffers.safetensors").unlink()
    write_state(checkpoint, header, groups)


def test_a_checkpoint_alone_gives_the_model_whatever_its_ranks_critic_or_buffers(monkeypatch):
    base = save_model(Path("base"), "glm4_moe")
    assert train(*QUICK, "evaluator=none", "model.path=base", "loss.critic={}") == 0
    split_between_ranks(LAST, 3)
    shutil.copytree(LAST, "moved/alone")
    as_an_earlier_release_wrote_it(LAST)  # its buffers are in the base alone
    assert export(RUN, "older") == 0
    check_same_model("older", RUN / "hf/final")

    shutil.rmtree(base)
    monkeypatch.chdir("moved")
    monkeypatch.setattr(export_module, "FILE_BYTES", 50_000)
    assert export("alone", "new/out") == 0
    assert len(list(Path("new/out").glob("model-*.safetensors"))) > 2
    check_same_model("new/out", ".." / RUN / "hf/final")


def test_lora_is_merged_into_the_base_that_was_trained_on_or_left_an_adapter(capsys):
    save_model(Path("base"))
    lora = [*QUICK, "evaluator=none", "model.path=base", "model.lora.rank=2"]
    assert train(*lora, "model.dtype=bfloat16") == 0
    assert train(*lora, "model.dtype=bfloat16", "model.lora.export=adapter", "work_dir=apart") == 0
    split_between_ranks(LAST, 3)
    assert export(RUN, "merged") == export("apart", "merged_too", "--merge") == 0
    check_same_model("merged", RUN / "hf/final")
    check_same_model("merged_too", RUN / "hf/final")

    Path("base").rename("elsewhere")
    assert export("apart", "adapter") == 0
    ours, theirs = (
        load_file(f"{folder}/adapter_model.safetensors") for folder in ("adapter", "apart/hf/final")
    )
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
    settings = json.loads(Path("adapter/adapter_config.json").read_text())
    assert settings["base_model_name_or_path"] == str(Path("base").absolute())
    assert export(RUN, "out") == 2
    assert "give its place with --base" in capsys.readouterr().err
    assert export(RUN, "out", "--base", "elsewhere") == 0
    check_same_model("out", RUN / "hf/final")


def test_a_checkpoint_of_release_0cdb1cb_is_exported_from_anywhere(monkeypatch, capsys):
    with tarfile.open(TESTS / "run_folders/release-0cdb1cb.tar.gz") as file:
        file.extractall("old", filter="data")
    Path("old/model/model.safetensors").unlink()
    assert export("old" / RUN, "out") == 0
    saved = load_file("old" / RUN / "checkpoints/step-2/weights-00000.safetensors")
    torch.testing.assert_close(dict(state("out")), saved, atol=0, rtol=0)
    Path("old/model").rename("elsewhere")
    assert export("old" / RUN, "again") == 2
    assert "whose place --base can give" in capsys.readouterr().err
    assert export("old" / RUN, "again", "--base", "elsewhere") == 0


def test_export_dtype_rounds_every_export_and_no_checkpoint():
    assert train(*QUICK, "checkpoint.export_dtype=bfloat16") == 0
    assert export(LAST, "same") == export(LAST, "exact", "--dtype", "float32") == 0
    exact = weights("exact")
    assert exact.dtype == torch.float32 and not exact.bfloat16().float().equal(exact)
    for folder in (RUN / "hf/final", "same"):
        assert weights(folder).equal(exact.bfloat16())
    for folder in (RUN / "hf/final", RUN / "hf/best", "same"):
        model = AutoModelForCausalLM.from_pretrained(folder)
        assert model.dtype == weights(folder).dtype == torch.bfloat16


def test_bad_input_is_refused_and_a_failure_leaves_nothing(monkeypatch, capsys):
    def check_refused(source, out, cause, status=2):
        before = sorted(os.listdir())
        assert export(source, out) == status
        assert cause in " ".join(capsys.readouterr().err.split())
        assert sorted(os.listdir()) == before

    def disk_is_full(*_):
        raise OSError(28, "No space left on device")

    assert train(*QUICK, "evaluator=none") == 0
    check_refused(RUN, "runs", "exists, and is left as it is")
    check_refused(RUN, "tiny.py/out", "cannot write")
    check_refused("missing", "out", "no run or checkpoint at missing")
    check_refused(RUN / "hf/final", "out", "is no checkpoint")
    monkeypatch.setattr(export_module, "tensor_bytes", disk_is_full)
    check_refused(RUN, "out", "No space left", status=1)
    (LAST / "weights-00000.safetensors").write_bytes(b"")
    check_refused(RUN, "out", "weights-00000.safetensors has changed")
    (LAST / "state.msgpack").unlink()
    check_refused(LAST, "out", "state.msgpack is missing")


def test_every_export_has_the_runs_template_stop_ids_and_overrides():
    Path("own.jinja").write_text(TEMPLATE)
    options = [
        "data.chat_template=own.jinja",
        "data.template_kwargs.greeting=it's é",
        "sampler.stop=[20,21]",
        "model.config_overrides.rope_parameters.rope_theta=500",
    ]
    assert train(*QUICK, *options) == 0
    assert export(RUN, "out") == 0
    as_an_earlier_release_wrote_it(LAST)
    assert export(RUN, "older") == 0
    for folder in ("out", "older"):
        check_same_model(folder, RUN / "hf/final")
    for folder in ("out", RUN / "hf/best"):
        model = AutoModelForCausalLM.from_pretrained(folder)
        assert model.generation_config.eos_token_id == [EOS, 20, 21]
        assert model.config.rope_parameters["rope_theta"] == 500
        tokenizer = AutoTokenizer.from_pretrained(folder)
        step = json.loads(Path(folder, "xdapo.json").read_text())["step"]
        for sample in lines(f"samples/eval-{step:06d}.jsonl"):
            messages = [{"role": "user", "content": sample["problem"]}]
            prompt = tokenizer.apply_chat_template(messages, return_tensors="pt")
            assert tokenizer.decode(prompt["input_ids"][0]) == f"\nit's é<{sample['problem']}>"
            new = model.generate(**prompt, max_new_tokens=24)[0, prompt["input_ids"].shape[1] :]
            assert len(new) == sample["tokens"]
            assert tokenizer.decode(new).startswith(sample["response"])


@pytest.mark.parametrize("options", [[], ["model.lora.rank=2"]], ids=["full", "lora"])
def test_eval_scores_the_checkpoint_of_start_from(options, capsys):
    options = [*QUICK, "trainer.lr=0.05", *options]
    assert train(*options) == 0
    command = ["eval", "tiny.py", *options, "work_dir=unused"]
    assert run_command([*command, f"checkpoint.start_from={LAST}", "--samples", "again.jsonl"]) == 0
    first, last = ([s["response"] for s in lines(f"samples/eval-*{n}.jsonl")] for n in (0, 1))
    assert [sample["response"] for sample in lines("again.jsonl", ".")] == last != first
    assert not weights(RUN / "hf/final").equal(weights(os.environ["MODEL_PATH"]))
    assert run_command([*command, f"checkpoint.start_from={LAST}", "model.lora.rank=3"]) == 2
    assert "does not fit model.lora" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["eval", "check"])
def test_a_missing_start_from_is_refused(command, capsys):
    assert run_command([command, "tiny.py", "checkpoint.start_from=missing"]) == 2
    assert "no checkpoint at missing" in capsys.readouterr().err


def test_adapters_are_not_merged_into_a_base_that_has_changed(capsys):
    save_model(Path("base"))
    assert train(*QUICK, "evaluator=none", "model.path=base", "model.lora={}") == 0
    save_model(Path("base"), seed=1)
    assert export(RUN, "out") == 2
    assert "no longer holds the base model" in capsys.readouterr().err


def test_a_forks_config_scores_the_forks_own_export(capsys):
    assert train(*QUICK) == 0
    shutil.copytree(RUN / "hf", "fork/hf")
    fork = ["work_dir=fork", "checkpoint.start_from=pruned", "model.path=fork/hf/final"]
    assert run_command(["eval", "tiny.py", *QUICK, *fork]) == 0
    assert json.loads(capsys.readouterr().out)["eval/problems"] == 4

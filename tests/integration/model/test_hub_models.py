"""Models by their names on the hub, against a stand-in for it."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants
from huggingface_hub.utils import _http
from launcher import LAUNCH, actor_logs, checked_steps, launch
from mock_hub import mock_hub
from project import CONFIG, train, weights
from safetensors.torch import load, save
from tiny import save_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from xdapo import config as c
from xdapo.cli import run_command
from xdapo.engine.backend import EngineSetup
from xdapo.engine.vllm.backend import engine_arguments
from xdapo.model.source import find_model
from xdapo.utils import hub as hub_calls

pytestmark = pytest.mark.usefixtures("project")

FIRST, SECOND = "a" * 40, "b" * 40
QUICK = ["model.path=org/tiny", "steps=1", "evaluator=none", "schedule=synchronous", "filter=none"]
FOUR_CORES = "import os; os.sched_getaffinity = lambda _: range(4)"


def files_of(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.fixture
def hub(model_dir, tmp_path, monkeypatch):
    unwanted = dict.fromkeys(["pytorch_model.bin", "onnx/config.json", "modeling.py"], b"?")
    repositories = {"org/tiny": {FIRST: files_of(model_dir) | unwanted}}
    with mock_hub(repositories, tmp_path, monkeypatch) as server:
        yield server
        assert not server.fetched & unwanted.keys()


@pytest.fixture
def waits(monkeypatch):
    seconds = []
    for module in (hub_calls, _http):  # the hub's client waits by itself for some requests
        monkeypatch.setattr(module, "time", SimpleNamespace(sleep=seconds.append))
    return seconds


@pytest.mark.cluster
def test_four_ranks_and_their_engines_make_the_requests_of_one_process(hub):
    assert train(*QUICK, "work_dir=alone") == 0
    alone, hub.requests = hub.requests, []
    shutil.rmtree("cache")
    Path("tiny.py").write_text(FOUR_CORES + CONFIG)
    with launch([*LAUNCH, *QUICK, "resources.workers_per_node=4"]) as run:
        assert run.finish() == 0, run.output + actor_logs()
    assert sorted(hub.requests) == sorted(alone) != []
    assert len(checked_steps()) == 1


def test_vllm_is_given_the_commits_folder_and_needs_no_weights_there(hub):
    model = c.Model(path="org/tiny", revision=FIRST)
    setup = EngineSetup(model, c.VLLM(), torch.float32, False, False, 64, False)
    arguments = engine_arguments(setup, find_model(model))
    assert Path(arguments["model"], "config.json").is_file() and FIRST in arguments["model"]
    assert arguments["load_format"] == "dummy" and "model.safetensors" not in hub.fetched


def test_a_run_keeps_its_commit_when_the_hub_moves_on(hub, model_dir):
    options = [*QUICK, "model.lora.rank=2", "trainer.lr=1e-6"]  # the base is not in a checkpoint
    assert train(*options) == 0
    stored = json.loads(Path("runs/tiny/config.json").read_text())
    assert stored["origin"]["commits"] == {"org/tiny@main": FIRST}
    hub.repositories["org/tiny"][SECOND] = files_of(save_model("newer", seed=1))

    def is_near(folder, base):
        return weights(folder).allclose(weights(base), atol=1e-3)

    hub.requests.clear()
    assert train(*options, "steps=2") == 0
    assert hub.requests == []
    assert is_near("runs/tiny/hf/final", model_dir)
    shutil.rmtree("cache")
    assert run_command(["export", "runs/tiny", "out"]) == 0
    assert is_near("out", model_dir)
    assert train(*options, "work_dir=new") == 0
    assert is_near("new/hf/final", "newer")
    assert train(*options, "work_dir=chosen", f"model.revision={FIRST}") == 0
    assert is_near("chosen/hf/final", model_dir)


def test_a_launch_that_made_no_step_takes_a_mended_upload_with_all_files_of_its_index(hub):
    whole = hub.repositories["org/tiny"][FIRST]
    hub.repositories["org/tiny"][FIRST] = whole | {"model.safetensors": b"cut"}
    assert train(*QUICK) == 2
    tensors = load(whole.pop("model.safetensors"))
    index = {name: "head.safetensors" if "head" in name else "rest.safetensors" for name in tensors}
    for file in set(index.values()):
        whole[file] = save({name: tensors[name] for name in index if index[name] == file})
    listing = json.dumps({"metadata": {}, "weight_map": index}).encode()
    hub.repositories["org/tiny"][SECOND] = whole | {"model.safetensors.index.json": listing}
    assert train(*QUICK) == 0


@pytest.mark.parametrize("refused", ["/revision/", "/tree/"])
def test_too_many_requests_are_waited_out(refused, hub, waits):
    hub.refuses = lambda path: refused in path and len(waits) < 2
    assert train(*QUICK) == 0
    assert waits == [8, 8]  # the hub's 7 s, which it rounds down


def test_a_limit_that_never_lifts_is_named(hub, waits, capsys):
    hub.refuses = lambda path: True
    assert train(*QUICK) == 2
    assert "429" in capsys.readouterr().err and 600 < sum(waits) <= 900


def test_offline_a_run_needs_only_what_check_or_transformers_has_cached(hub, monkeypatch, capsys):
    def train_offline(folder):
        with monkeypatch.context() as patch:
            patch.setattr(constants, "HF_HUB_OFFLINE", True)
            return train(*QUICK, f"work_dir={folder}")

    assert train_offline("empty") == 2
    assert "--download" in capsys.readouterr().err
    assert run_command(["check", "tiny.py", *QUICK, "--download"]) == 0
    assert train_offline("checked") == 0
    shutil.rmtree("cache")
    AutoModelForCausalLM.from_pretrained("org/tiny"), AutoTokenizer.from_pretrained("org/tiny")
    assert train_offline("loaded") == 0


@pytest.mark.parametrize("setting", ["model.path=org/absent", "model.revision=v2"])
def test_an_unknown_name_or_revision_is_refused(setting, hub, capsys):
    assert train(*QUICK, setting) == 2
    assert setting.split("=")[1] in capsys.readouterr().err.splitlines()[-1]

"""Run folders that earlier commits wrote, each with its model, data and config."""

import json
import tarfile
from pathlib import Path

import pytest
from paths import TESTS
from project import lines, train, weights

from xdapo.checkpoint.frames import FORMAT_VERSION
from xdapo.cli import run_command
from xdapo.monitor.dashboard import samples
from xdapo.monitor.dashboard.grid import grid
from xdapo.monitor.dashboard.overview import states
from xdapo.monitor.dashboard.reader import RunReader

RUN = Path("runs/tiny")
FOLDERS = [*(f"format-{n}" for n in range(1, FORMAT_VERSION + 1)), "release-0cdb1cb"]


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    def unpack(name):
        with tarfile.open(TESTS / f"run_folders/{name}.tar.gz") as file:
            file.extractall(tmp_path, filter="data")

    monkeypatch.chdir(tmp_path)
    return unpack


@pytest.mark.parametrize("name", FOLDERS)
def test_the_dashboard_opens_every_format(unpack, name):
    unpack(name)
    reader = RunReader(RUN)
    assert states([reader])[0]["step"] == 3
    shown, row = samples.sample(reader, "step-000001", 0), lines("samples/step-*")[0]
    if "conversation" in row:
        assert [t["text"] for t in shown["turns"]] == [t["content"] for t in row["conversation"]]
    else:
        assert "".join(part["text"] for part in shown["stretches"]) == row["response"]
    assert len(grid(reader)["sets"]["default"]["problems"]) == 2


def test_format_1_is_left_as_it_is_and_its_model_starts_a_new_run(unpack, capsys):
    unpack("format-1")
    before = lines("metrics.jsonl")
    assert train("steps=4") == 2
    assert "format 1" in capsys.readouterr().err
    assert train("steps=1", f"model.path={RUN}/hf/final", "work_dir=new") == 0
    assert lines("metrics.jsonl") == before


@pytest.mark.parametrize("name", FOLDERS[1:])
def test_a_killed_run_goes_on_from_its_checkpoint_and_journal(unpack, name, capsys):
    """It has a checkpoint of step 2 and a journal of step 3, and died while training step 4."""
    unpack(name)
    before = lines("metrics.jsonl")
    saving = ["checkpoint.every=2", "checkpoint.keep_last=1", "checkpoint.keep_best=false"]
    assert train("steps=5", *saving) == 0
    printed = capsys.readouterr().err
    assert "replayed step 3" in printed and "changed" not in printed
    rows = lines("metrics.jsonl")
    assert rows[:4] == before and [row["step"] for row in rows[4:]] == [4, 5]
    # Step 4's log-probs come from the journal, so they match only if the weights are the same.
    assert rows[4]["mismatch/fresh_abs_mean"] < 1e-4
    assert not weights(RUN / "hf/final").equal(weights("model"))


def test_a_stored_run_keeps_its_reading_of_the_data_and_a_new_one_is_corrected(unpack, capsys):
    """Its data/ has a row or a file for each correction that docs/resume.md lists."""

    def reading(*overrides):
        assert run_command(["check", "tiny.py", "--json", *overrides]) == 0
        report = json.loads(capsys.readouterr().out)
        return report["data_digest"], report["sources"][0]["files"]

    unpack("misread-0cdb1cb")
    stored = json.loads((RUN / "config.json").read_text())["data_digest"]
    for steps in (3, 4):  # the second resume goes by what the first has stored
        assert train(f"steps={steps}") == 0
        assert "the training data" not in capsys.readouterr().err
    assert reading() == (stored, 3)
    assert "['4']" in {row["gold"] for row in lines("samples/step-*")}

    assert train("steps=1", "work_dir=new") == 2
    assert "not supported" in capsys.readouterr().err
    Path("data/images.jsonl").unlink()
    assert train("steps=1", "work_dir=new") == 0
    assert train("steps=2", "work_dir=new") == 0
    assert {row["gold"] for row in lines("samples/step-*", "new")} == {"4"}
    fork = ["work_dir=fork", f"checkpoint.start_from={RUN}/checkpoints/step-4"]
    assert reading(*fork) == reading("work_dir=new")
    assert reading(*fork)[1] == 4

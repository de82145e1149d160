"""Hub names, against a stand-in for the hub on loopback."""

import json
import shutil
from pathlib import Path

import datasets
import pytest
from huggingface_hub import constants
from mock_hub import mock_hub

from xdapo import config as c
from xdapo.cli import run_command
from xdapo.data.problems import read_problems
from xdapo.errors import InputError

pytestmark = pytest.mark.usefixtures("project")


def content(name):
    """One problem, whose question is the file's name."""
    if name.endswith(".csv"):
        return f"question,answer\n{name},025\n"
    return json.dumps({"question": name, "answer": "025"})


def read(path, held_out=False, **source):
    problems = read_problems(c.Source(path, **source), c.Data(), held_out=held_out)
    assert {problem.answer for problem in problems} == {"025"}
    return [problem.messages[0]["content"] for problem in problems]


CARD = """---
configs:
- config_name: main
  data_files:
  - {split: train, path: main/a-*}
  - {split: test, path: [main/b.csv]}
- config_name: hard
  data_dir: more
---
"""
HUB = {
    "org/carded": ["README.md", "main/a-0.jsonl", "main/a-1.jsonl", "main/b.csv", "more/c.jsonl"],
    "org/bare": [".gitattributes", "data/train-0.jsonl", "data/validation-0.jsonl"],
    "org/topics": [f"data/{name}-00000-of-00001.jsonl" for name in ("algebra", "geometry")],
    "org/loose": ["problems.jsonl", "test.jsonl"],
    "org/exam": ["test.csv"],
    "org/script": ["script.py"],
}
COMMIT = "c" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    repositories = {
        name: {COMMIT: {f: (CARD if f == "README.md" else content(f)).encode() for f in files}}
        for name, files in HUB.items()
    }
    with mock_hub(repositories, tmp_path, monkeypatch) as server:
        yield server


def test_a_hub_name_fetches_one_split_of_one_subset(hub):
    assert read("org/carded", subset="main") == ["main/a-0.jsonl", "main/a-1.jsonl"]
    assert not hub.fetched & {"main/b.csv", "more/c.jsonl"}
    assert read("org/carded", subset="main", split="test") == ["main/b.csv"]
    assert read("org/carded", subset="hard") == ["more/c.jsonl"]
    assert read("org/bare") == ["data/train-0.jsonl"]
    assert read("org/bare", held_out=True) == ["data/validation-0.jsonl"]
    assert read("org/exam") == ["test.csv"]
    assert read("org/topics", split="geometry") == HUB["org/topics"][1:]
    assert read("org/loose") == ["problems.jsonl"]
    for path, source, cause in [
        ("org/topics", {}, "several splits, which are never merged: algebra"),
        ("org/carded", {}, "needs a subset: choose one of main, hard"),
        ("org/carded", {"subset": "main", "split": "dev"}, "no split dev; it has train"),
        ("org/script", {}, "has no JSON, parquet, CSV or TSV files"),
        ("org/absent", {}, "no data file at org/absent, and as a name on the hub.*404"),
    ]:
        with pytest.raises(InputError, match=cause):
            read(path, **source)


def test_check_downloads_what_a_run_then_reads_offline(hub, monkeypatch, capsys):
    command = ["check", "tiny.py", "--json", "data.train=org/carded", "data.train.subset=main"]
    command += ["data.eval=org/carded", "data.eval.subset=main"]
    # Even on a machine that lacks the run's devices.
    assert run_command([*command, "--download", "resources.workers_per_node=9999"]) == 2
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.fetched.clear()
    assert run_command(command) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["train_problems"], report["eval_problems"], hub.fetched) == (2, 1, set())
    with pytest.raises(InputError, match=r"cache lacks it.*--download"):
        read("org/carded", subset="hard")
    next(Path("cache").glob("*/snapshots/*/main/a-1.jsonl")).unlink()
    with pytest.raises(InputError, match="cache lacks it"):
        read("org/carded", subset="main")


def test_what_load_dataset_has_cached_is_read_offline(hub, monkeypatch, tmp_path, caplog):
    """It leaves the repository's files, but no list of them, and its own copy in Arrow."""
    names = ["train.csv", "test.csv"]
    repository = tmp_path / "cache/datasets--org--sums"
    for folder in (repository / "snapshots" / COMMIT, tmp_path / "sums"):
        folder.mkdir(parents=True)
        for name in names:
            (folder / name).write_text(content(name))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    datasets.load_dataset(str(tmp_path / "sums"))
    (tmp_path / "datasets/sums").rename(tmp_path / "datasets/org___sums")
    assert read("org/sums") + read("org/sums", held_out=True) == names
    shutil.rmtree(repository)
    [problem] = read_problems("org/sums", c.Data(), held_out=True)
    assert (problem.question, problem.answer) == ("test.csv", "25")
    assert "where 025 may be 25" in caplog.text

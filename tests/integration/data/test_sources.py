"""Folders, globs, hub names, and several sources with weights."""

import hashlib
import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants
from tiny import make_problem

from xdapo import config as c
from xdapo.cli import run_command
from xdapo.config.loading import load_config
from xdapo.data.problems import read_problems
from xdapo.data.sampler import MixturePart, ProblemSampler
from xdapo.errors import InputError

pytestmark = pytest.mark.usefixtures("project")


def content(name):
    """One problem, whose question is the file's name."""
    if name.endswith(".csv"):
        return f"question,answer\n{name},025\n"
    return json.dumps({"question": name, "answer": "025"})


def write(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content(name))


def read(path, held_out=False, **source):
    problems = read_problems(c.Source(path, **source), c.Data(), held_out=held_out)
    assert {problem.answer for problem in problems} == {"025"}
    return [problem.messages[0]["content"] for problem in problems]


def test_a_folder_or_a_glob_gives_its_data_files_in_order_and_says_what_it_leaves(caplog):
    caplog.set_level("INFO", "xdapo")
    write("test/b.csv", "test/a/latest.json", "test/.hidden.json", "test/x.md", "test/state.json")
    assert read("test") == read("test/**") == ["test/a/latest.json", "test/b.csv"]
    assert "reading a/latest.json, b.csv; not state.json, x.md" in caplog.text
    assert read("te*/*.csv") == ["test/b.csv"]
    write("set [1].jsonl")
    assert read("set [1].jsonl") == ["set [1].jsonl"]


@pytest.mark.parametrize("path", ["d", "d/**/*.jsonl"])
@pytest.mark.parametrize(
    ("train", "other", "split"),
    [
        ("train.jsonl", "test.jsonl", "test"),
        ("gsm8k_train_2000.jsonl", "gsm8kTestMini.jsonl", "test"),
        ("train/0.jsonl", "val/0.jsonl", "val"),
        ("problems.jsonl", "dev-1.jsonl", "validation"),
        ("train.jsonl", "aime-2024.jsonl", "2024"),
    ],
)
def test_training_and_evaluation_files_are_never_merged(path, train, other, split):
    write(f"d/{train}", f"d/{other}")
    with pytest.raises(InputError, match=r"several splits.*split=train"):
        read(path)
    assert read(path, split="train") == [f"d/{train}"]
    assert read(path, split=split) == [f"d/{other}"]


def test_a_split_of_another_name_takes_only_its_files_and_never_spans_two():
    write("d/train_easy.jsonl", "d/train_hard.jsonl", "d/test_hard.jsonl")
    assert read("d", split="train_hard") == ["d/train_hard.jsonl"]
    for split in ("hard", "train_absent"):
        with pytest.raises(InputError, match=f"has no split {split}"):
            read("d", split=split)


def test_what_a_folder_lacks_is_named():
    write("d/main/train.jsonl", "d/hard/train.jsonl", "notes/a.md")
    assert read("d", subset="hard") == ["d/hard/train.jsonl"]
    Path("d/hard/train-2.jsonl").touch()
    for path, source, cause in [
        ("d", {"subset": "easy"}, "no subset easy; it has hard, main"),
        ("d", {"split": "test"}, "no split test; it has train"),
        ("d", {}, r"d/hard/train-2\.jsonl holds no problems"),
        ("notes", {}, "holds no file that ends in"),
        ("d/*.csv", {}, "no data file matches"),
        ("d/absent.jsonl", {}, "no data file at d/absent.jsonl$"),
    ]:
        with pytest.raises(InputError, match=cause):
            read(path, **source)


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
    "org/exam": ["test.csv"],
    "org/script": ["script.py"],
}
COMMIT = "c" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        path = unquote(urlsplit(self.path).path).removeprefix("/api").removeprefix("/datasets/")
        owner, name, action, _, file = [*path.split("/", 4), "", "", "", ""][:5]
        files = {
            f: CARD if f == "README.md" else content(f) for f in HUB.get(f"{owner}/{name}", [])
        }
        if action == "tree":
            listed = [{"type": "file", "path": f, "size": len(files[f]), "oid": "0"} for f in files]
            body = json.dumps(listed)
        else:
            body = files.get(file) or json.dumps({"id": f"{owner}/{name}", "sha": COMMIT})
        self.server.fetched.add(file)
        self.send_response(200 if files else 404)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body.encode()).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body.encode()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in on loopback, with an empty cache."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.fetched, address = set(), f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_hub_name_fetches_one_split_of_one_subset(hub):
    assert read("org/carded", subset="main") == ["main/a-0.jsonl", "main/a-1.jsonl"]
    assert not hub.fetched & {"main/b.csv", "more/c.jsonl"}
    assert read("org/carded", subset="main", split="test") == ["main/b.csv"]
    assert read("org/carded", subset="hard") == ["more/c.jsonl"]
    assert read("org/bare") == ["data/train-0.jsonl"]
    assert read("org/bare", held_out=True) == ["data/validation-0.jsonl"]
    assert read("org/exam") == ["test.csv"]
    for path, source, cause in [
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


def data(*overrides):
    return load_config(Path("tiny.py"), overrides).experiment.data


def test_overrides_name_sources_and_their_fields():
    assert data().train == "data.jsonl"
    assert [data(f"data.train={p}").train for p in ("007", "[ab].csv")] == ["007", "[ab].csv"]
    assert data("data.train.split=2024").train == c.Source("data.jsonl", split="2024")
    assert data("data.eval.split=test", "data.eval=a").eval == c.Source("a", split="test")
    listed = 'data.train=["a", {"path": "b", "weight": 3}]'
    assert data(listed, "data.train.0.weight=1").train == (
        c.Source("a", weight=1),
        c.Source("b", weight=3),
    )
    for overrides, cause in [
        ([listed], "data.train: give a weight to every source, or to none"),
        ([listed, "data.train.weight=1"], "the source's number, 0 to 1"),
        (["data.train.wieght=1"], "did you mean 'weight'"),
        (["data.train.weight=0"], "^data.train.weight: Input should be greater than 0, not 0$"),
        (["data.train=[]"], "is empty"),
        (["data.train=[3]"], "a source is a path or a c.Source, not 3"),
        (["data.eval.split=test"], "no such source is set"),
        (["data.eval=a", "data.eval.weight=2"], "a weight has no effect here"),
    ]:
        with pytest.raises(InputError, match=cause):
            data(*overrides)


def test_a_source_takes_from_data_only_what_it_leaves_unset():
    own = c.Source(Path("b"), answer_column="y", require_answer=True)
    config = c.Data(train=[Path("a"), own], answer_column="x", require_answer=False)
    assert config.sources("train") == [c.Source("a", answer_column="x", require_answer=False), own]
    assert c.Data(**json.loads(json.dumps(config.model_dump()))) == config


def weighted(seed=0, epochs=None):
    names = [
        f"{letter}{n}" for letter, size in (("a", 4), ("b", 30), ("c", 6)) for n in range(size)
    ]
    shares = [MixturePart(4, 0.5), MixturePart(30, 0.3), MixturePart(6, 0.2)]
    return ProblemSampler([*map(make_problem, names)], c.Sampler(samples=2), seed, epochs, shares)


def drawn(sampler, count):
    return [sampler.draw().problem.answer for _ in range(count)]


def test_weights_share_out_every_stretch_of_draws_and_each_source_goes_round_whole():
    draws = drawn(weighted(), 200)
    for start in range(190):
        assert Counter(name[0] for name in draws[start : start + 10]) == {"a": 5, "b": 3, "c": 2}
    own = [name for name in draws if name[0] == "b"]
    assert len(set(own[:30])) == len(set(own[30:])) == 30
    assert own[:30] != own[30:]
    assert draws != drawn(weighted(seed=1), 200)
    assert weighted(epochs=3).remaining == 120


def test_a_weighted_draw_depends_only_on_its_number():
    draws, sampler = drawn(weighted(), 200), weighted()
    for start in (171, 40, 3, 99):
        sampler.drawn = start
        assert drawn(sampler, 20) == draws[start : start + 20]

"""Folders and globs, and their splits."""

import json
from pathlib import Path

import pytest

from xdapo import config as c
from xdapo.data.problems import read_problems
from xdapo.errors import InputError


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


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


@pytest.mark.parametrize(
    "word", ["evaluate_expressions", "testimony", "validity", "trains", "held_karp", "devices"]
)
def test_a_word_that_only_begins_like_a_split_names_none(word):
    write("d/add.jsonl", f"d/{word}.jsonl")
    assert read("d") == read("d", split="train") == ["d/add.jsonl", f"d/{word}.jsonl"]


@pytest.mark.parametrize("word", ["evaluation", "held-out", "HeldOut", "testmini", "evaluate"])
def test_a_test_split_is_found_under_its_other_names(word):
    write("d/train.jsonl", f"d/{word}.jsonl")
    assert read("d", split="test") == [f"d/{word}.jsonl"]

"""Runs whose data is given in memory."""

import json
import subprocess
import sys
from pathlib import Path

from project import CONFIG, lines, train, weights

from xdapo.cli import run_command

IN_MEMORY = """
import json

import datasets
import pandas

rows = [json.loads(line) for line in open("data.jsonl")]
data = experiment.data.replace(train={train}, eval={eval})
experiment = experiment.replace(data=data)
"""


def test_a_run_that_began_on_a_file_resumes_on_a_dataset(project, monkeypatch, capsys):
    options = ["schedule=synchronous", "filter=none"]
    assert train(*options, "steps=2", "work_dir=unbroken") == 0
    assert train(*options, "steps=1") == 0
    monkeypatch.delenv("DATA_PATH")
    dataset = IN_MEMORY.format(train="datasets.Dataset.from_list(rows)", eval=None)
    Path("tiny.py").write_text(CONFIG + dataset)
    assert train(*options, "steps=2") == 0
    assert lines("samples/step*2*") == lines("samples/step*2*", "unbroken") != []
    assert (weights("runs/tiny/hf/final") - weights("unbroken/hf/final")).abs().max() < 1e-6
    stored = Path("runs/tiny/config.json").read_text()
    assert "<Dataset of 100 rows>" in stored and "What is" not in stored

    frame = IN_MEMORY.format(train="rows", eval="pandas.DataFrame(rows[:7])")
    Path("tiny.py").write_text(CONFIG + frame)
    capsys.readouterr()
    assert run_command(["check", "tiny.py", "--json", "--download"]) == 0
    sources = json.loads(capsys.readouterr().out)["sources"]
    assert [(source["source"], source["problems"]) for source in sources] == [
        ("<data.train: list of 100 rows>", 93),
        ("<data.eval: DataFrame of 7 rows>", 7),
    ]
    assert run_command(["data", "data.jsonl", "--config", "tiny.py"]) == 0


def test_a_list_or_a_file_loads_neither_datasets_nor_pandas(project):
    script = """
import sys
from xdapo import config as c
from xdapo.data.corpus import read_sources

data = c.Data(train=[[{"question": "q", "answer": 0.5}], "data.jsonl"])
read_sources(c.Experiment(name="x", steps=1, data=data), trains=True)
assert not {"datasets", "pandas"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)

"""The examples of the README and of docs/python.md, and a notebook, each run as it is written."""

import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from paths import ROOT
from project import CONFIG, lines, train
from tiny import save_model

pytestmark = pytest.mark.usefixtures("project")

EXAMPLE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.fixture
def example_model(project):
    """A tiny model in a folder of the real one's name, so that no example needs a network."""
    save_model(Path(EXAMPLE_MODEL), eos_bias=2.0, max_position_embeddings=4096)


def run_notebook(*cells, **options):
    """Returns each cell's outputs."""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(text) for text in cells])
    NotebookClient(notebook, kernel_name="python3", timeout=300, **options).execute()
    return [cell.outputs for cell in notebook.cells]


def printed(outputs):
    return "".join(output.text for output in outputs if output.output_type == "stream")


@pytest.mark.usefixtures("example_model")
def test_the_readmes_example_runs_as_a_script():
    Path("example.py").write_text(python_blocks("README.md")[0])
    done = subprocess.run([sys.executable, "example.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert Path(done.stdout.strip(), "model.safetensors").exists()


@pytest.mark.usefixtures("example_model")
def test_the_python_pages_examples_run_in_a_notebook():
    Path("configs").symlink_to(ROOT / "configs")
    outputs = run_notebook(*python_blocks("docs/python.md"))
    assert "step 1/" in printed(outputs[0]) and "\x1b" not in printed(outputs[0])


def test_an_interrupted_notebook_leaves_a_run_that_it_and_the_command_line_resume():
    start = """
import os, signal, time, xdapo

def press_stop(metrics):
    if metrics["step"] == 2:
        os.kill(os.getpid(), signal.SIGINT)  # what Jupyter's stop button sends
        time.sleep(5)

loaded = xdapo.load_config("tiny.py").replace(judger=starts_low)
xdapo.train(loaded.replace(steps=99, callbacks=[press_stop]))
"""
    resume = "print(len((await xdapo.train_async(loaded)).metrics))"
    _, stopped, resumed = run_notebook(CONFIG, start, resume, allow_errors=True)
    assert [out.ename for out in stopped if out.output_type == "error"] == ["KeyboardInterrupt"]
    assert "step 2/99" in printed(stopped) and "the weights so far are in" in printed(stopped)
    assert "step 3/3" in printed(resumed) and printed(resumed).endswith("4\n")
    assert train("steps=4") == 0
    assert [row["step"] for row in lines("metrics.jsonl")] == [0, 1, 2, 3, 4]


@pytest.mark.cluster
def test_a_notebook_trains_and_evaluates_on_ray_several_times(monkeypatch):
    monkeypatch.delenv("RAY_AUTH_TOKEN")  # so each run makes its own
    set_up = """
import asyncio, concurrent.futures, psutil, ray, xdapo

def policy_gradient(new, old, advantages):
    return -advantages * new

apart = ["resources.workers_per_node=2", "schedule=disaggregated"]
on_ray = xdapo.load_config("tiny.py", *apart).replace(loss=c.PolicyLoss(type=policy_gradient))
"""
    outputs = run_notebook(
        CONFIG + set_up,
        "print(len(xdapo.train(on_ray.replace(steps=1)).metrics))",
        "before = asyncio.all_tasks()\nresult = await xdapo.train_async(on_ray.replace(steps=2))\n"
        "assert asyncio.all_tasks() <= before, asyncio.all_tasks() - before\n"
        "print(len(result.metrics))",
        "with concurrent.futures.ThreadPoolExecutor() as pool:\n"
        "    print(pool.submit(xdapo.evaluate, on_ray).result()['eval/problems'])",
        "print(ray.is_initialized(), psutil.Process().children(recursive=True))",
    )
    results = ["".join(o.text for o in cell if o.get("name") == "stdout") for cell in outputs[1:]]
    assert results == ["2\n", "3\n", "16\n", "False []\n"]
    assert all(row["mismatch/load_abs_mean"] < 1e-3 for row in lines("metrics.jsonl")[1:])

"""Checks a whole run: a few steps of a tiny model, launched as a user would launch them."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from xdapo.config.loading import ENVIRONMENT
from xdapo.doctor.machine import CheckResult, Target
from xdapo.doctor.workloads import TINY, random_model, save_with_tokenizer

_STEPS = 3
_TIMEOUT_S = 180
_CONFIG = """
from xdapo import config as c

def is_even(response, answer):
    return sum(response.encode()) % 2 == 0

experiment = c.Experiment(
    name="doctor",
    steps={steps},
    model=c.Model(path="model", kernels={kernels!r}),
    data=c.Data(train="problems.jsonl", max_prompt_tokens=128),
    resources=c.Resources(device={device!r}),
    engine=c.Embedded(),
    sampler=c.Sampler(prompts=2, samples=4, max_tokens=8),
    judger=is_even,
    trainer=c.Trainer(lr=1e-3, updates=2, pack_tokens=256),
)
"""


def check_steps(target: Target) -> CheckResult:
    """Checks that a launch in a new process makes all its steps, and skips no update."""
    with tempfile.TemporaryDirectory(prefix="xdapo-doctor-") as name:
        folder = Path(name)
        _write_project(folder, target)
        # The user's MODEL_PATH and the like are meant for their own runs.
        environment = {key: value for key, value in os.environ.items() if key not in ENVIRONMENT}
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        result = subprocess.run(
            [sys.executable, "-m", "xdapo.launch", "doctor.py"],
            cwd=folder,
            env=environment,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_S,
        )
        if result.returncode:
            return False, f"the run exited with {result.returncode}: {result.stderr[-2000:]}"
        lines = (folder / "runs/doctor/metrics.jsonl").read_text().splitlines()
    rows = [row for row in map(json.loads, lines) if "train/updates" in row]
    updates = sum(row["train/updates"] for row in rows)
    skipped = sum(row["train/skipped_updates"] for row in rows)
    detail = f"{len(rows)} steps with {updates} updates, and {skipped} skipped"
    return len(rows) == _STEPS and not skipped, detail


def _write_project(folder: Path, target: Target) -> None:
    """Writes the model, the data and the config of the run."""
    save_with_tokenizer(random_model(TINY, torch.device("cpu")), folder / "model")
    problems = ({"question": f"What is {n} + {n}?", "answer": str(2 * n)} for n in range(32))
    (folder / "problems.jsonl").write_text("".join(json.dumps(row) + "\n" for row in problems))
    settings = {"kernels": target.settings.kernels, "device": target.device.type}
    (folder / "doctor.py").write_text(_CONFIG.format(steps=_STEPS, **settings))

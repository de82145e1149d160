"""A user's project for a tiny model: a config, how to run it, and how to read its results."""

import json
from pathlib import Path

import torch
from paths import ROOT
from safetensors.torch import load_file

from xdapo.cli import run_command

CONFIGS = ROOT / "configs"
CONFIG = """
from xdapo import config as c

def starts_low(response, answer):
    return response[:1] in tuple("01234")

experiment = c.Experiment(
    name="tiny",
    steps=3,
    data=c.Data(max_prompt_tokens=64, holdout=16),
    resources=c.Resources(device="cpu"),
    sampler=c.Sampler(prompts=4, samples=6, max_tokens=24),
    schedule=c.Colocated(oversample=0.5),
    judger=starts_low,
    overlong=c.Overlong(buffer_tokens=4),
    trainer=c.Trainer(lr=3e-3, updates=2, pack_tokens=256),
    evaluator=c.Evaluator(every=2),
)
"""
FATES = ("trained", "filtered", "expired", "failed")


def train(*overrides, config="tiny.py"):
    return run_command(["train", str(config), *overrides])


def judge_with(expression):
    Path("tiny.py").write_text(CONFIG.replace('response[:1] in tuple("01234")', expression))


def lines(name, folder="runs/tiny"):
    paths = sorted(Path(folder).glob(name))
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]


def weights(folder):
    tensors = load_file(Path(folder, "model.safetensors"))
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])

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
# Each of these goes after CONFIG.
GAME = """
import random
from xdapo import Step

class Game:
    def reset(self, seed, level):
        self.log("open")
        return f"Game {seed % 1000} at level {level}"

    def step(self, action):
        won = action[:1] in tuple("012")
        return Step("No.", reward=1.0 if won else -0.25, done=won, correct=won)

    def close(self):
        self.log("close")

    def log(self, event):
        with open("instances.log", "a") as file:
            file.write(event + "\\n")

experiment = experiment.replace(
    agent=c.Environment(factory=Game, max_turns=3),
    judger=None,
    sampler=c.Sampler(prompts=4, samples=6, max_tokens=96),
)
"""
AGENT = """
from concurrent.futures import ThreadPoolExecutor
import openai
from xdapo import Verdict

HTTP = openai.DefaultHttpxClient()

def play(base_url, api_key, level):
    client, answers = openai.OpenAI(base_url=base_url, api_key=api_key, http_client=HTTP), []

    def ask(*texts):
        roles = ("user", "assistant", "user")
        messages = [{"role": role, "content": text} for role, text in zip(roles, texts)]
        answers.append(client.chat.completions.create(model="m", messages=messages, max_tokens=6))
        return answers[-1].choices[0].message.content

    first = ask(f"Level {level}")
    ask(f"Level {level}", first, "Go on")
    with ThreadPoolExecutor() as pool:
        list(pool.map(ask, ["Sum up", "Sum up"]))
    used, won = sum(a.usage.completion_tokens for a in answers), first[:1] in tuple("01234")
    return Verdict(float(won), won, {"used": used})

experiment = experiment.replace(
    agent=c.Agent(function=play),
    judger=None,
    sampler=c.Sampler(prompts=4, samples=6, max_tokens=40),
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

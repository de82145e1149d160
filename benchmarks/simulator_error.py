"""How far `xdapo simulate --like RUN` is from the measured step times of other settings.

    launch/offline.sh python benchmarks/simulator_error.py [--rounds 3] [--no-ray]

Each round makes a real run of every setting, and predicts all of a family from its first. An error
is the median of the rounds' sizes. The model is a small random one whose responses end at random,
and the judger a checksum, so that many steps are cheap and nothing is learnt on the way.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean, median

sys.path.append(str(Path(__file__).parents[1] / "tests/helpers"))

import torch
from tiny import EOS, make_model, make_tokenizer

CONFIG = """
from zlib import crc32
from xdapo import Verdict, config as c

def judge(response, answer):
    is_right = crc32(response.encode()) % 5 == 0
    return Verdict(1.0 if is_right else -1.0, is_right)

experiment = c.Experiment(
    name="run",
    steps={steps},
    model=c.Model(path="model"),
    data=c.Data(train="problems.jsonl", max_prompt_tokens=64),
    resources=c.Resources(device="cpu", workers_per_node=1),
    sampler=c.Sampler(prompts=6, samples=4, max_tokens=128),
    schedule=c.Colocated(oversample=0.5),
    judger=judge,
    overlong=None,
    trainer=c.Trainer(lr=1e-9, updates=1, pack_tokens=1024, activation_checkpointing=False),
    evaluator=None,
)
"""
TWO = "resources.workers_per_node=2"
FAMILIES = {
    "one device": [
        "",
        "schedule=synchronous",
        "schedule=synchronous schedule.oversample=1",
        "schedule.oversample=2 schedule.max_staleness=2",
        "sampler.prompts=12 trainer.updates=4",
        "filter=none sampler.max_tokens=48",
    ],
    "Ray": [
        TWO,
        f"{TWO} schedule=synchronous",
        f"{TWO} schedule=disaggregated schedule.oversample=2 schedule.max_staleness=2",
    ],
}
WARM_UP, TOLERANCE = 4, 0.15


def prepare(folder, steps):
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4}
    model = make_model("qwen2", **sizes, initializer_range=0.02)
    with torch.no_grad():  # one feature that all tokens have raises the chance of an end
        model.model.embed_tokens.weight[:, 0] = 1
        model.lm_head.weight[:, 0] = 0
        model.lm_head.weight[EOS, 0] = 0.25
    model.save_pretrained(folder / "model")
    make_tokenizer().save_pretrained(folder / "model")
    rows = ({"question": f"{n * 7919 % 1000} and {n} make what?", "answer": 1} for n in range(999))
    (folder / "problems.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    (folder / "config.py").write_text(CONFIG.format(steps=WARM_UP + steps))


def xdapo(folder, command, run, *arguments):
    words = [sys.executable, "-c", "from xdapo.cli import main; main()", command, "config.py"]
    options = {"cwd": folder, "env": os.environ | {"WORK_DIR": run}, "text": True}
    done = subprocess.run([*words, *arguments], capture_output=True, **options)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def measured_s(folder, run, overrides):
    xdapo(folder, "train", run, *overrides)
    rows = map(json.loads, (folder / run / "metrics.jsonl").read_text().splitlines())
    return fmean(row["time/step_s"] for row in rows if row["step"] > WARM_UP)


def predicted_s(folder, like, overrides):
    output = xdapo(folder, "simulate", like, "--like", like, "--json", "--steps=100", *overrides)
    return json.loads(output)["step_s"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=12, help="after a warm-up")
    parser.add_argument("--no-ray", action="store_true")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="a new one, for the runs")
    args, errors = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        (folder := args.keep or Path(scratch, "runs")).mkdir()
        prepare(folder, args.steps)
        for family, settings in list(FAMILIES.items())[: 1 if args.no_ray else None]:
            pairs = {setting: [] for setting in settings}
            for seed in range(args.rounds):
                for index, setting in enumerate(settings):
                    name, overrides = f"{family} {seed}", [*setting.split(), f"seed={seed}"]
                    real = measured_s(folder, f"{name} {index}", overrides)
                    pairs[setting].append((real, predicted_s(folder, f"{name} 0", overrides)))
            for setting, own in pairs.items():
                by_round = [round(predicted / real - 1, 3) for real, predicted in own]
                errors.append(median(map(abs, by_round)))
                row = {"setting": setting, "measured_s": round(median(s for s, _ in own), 2)}
                print(json.dumps(row | {"error": errors[-1], "by_round": by_round}), flush=True)
    return 0 if max(errors) <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())

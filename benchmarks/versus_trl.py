"""xdapo beside TRL's GRPOTrainer on the workload of trl_sides.py, in one run.

    python benchmarks/versus_trl.py step        seconds a step and peak memory, at one update a step
    python benchmarks/versus_trl.py accuracy    seconds to 65% on held-out problems, for three seeds

The two processes take turns, and a step's time is the sum of its own. Loading, saving and
evaluating are not timed. One evaluator scores both sides' weights after each step
from the fourth.
"""

import argparse
import json
import math
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median

import numpy as np
import torch
import trl_sides
from turns import Side, take_turns

from xdapo import config as c
from xdapo.engine.embedded.backend import EmbeddedBackend
from xdapo.engine.job import Job
from xdapo.engine.protocol import Request, SamplingParams
from xdapo.model.source import find_model
from xdapo.types import FinishReason

SPEEDUP, MEMORY, ACCURACY = 3.0, 0.7, 0.65
TURN_S = {"xdapo": 2.0, "trl": 2.0 * SPEEDUP}  # so that both end at about the same time


def accuracy(weights=None):
    """Greedy. A response that is cut off is wrong."""
    source = find_model(c.Model(path=trl_sides.MODEL))
    own = replace(source, path=str(weights or source.path))
    sampling = SamplingParams(trl_sides.MAX_TOKENS, temperature=0, stop_ids=source.stop_ids)
    jobs = {}
    for number, row in enumerate(trl_sides.problems()[1]):
        turns = {"system": trl_sides.SYSTEM, "user": row["question"]}
        messages = [{"role": role, "content": text} for role, text in turns.items()]
        encoded = source.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        prompt = np.array(encoded["input_ids"], np.int32)
        jobs[Job(Request(prompt, prompt[:0], sampling, 0, number))] = str(row["answer"])
    model, config = own.load_weights(torch.device("cpu")), c.Embedded(max_requests=len(jobs))
    scheduler = EmbeddedBackend(model, config, 64 + trl_sides.MAX_TOKENS, source.decode).scheduler
    scheduler.step(list(jobs))
    while not all(job.finish for job in jobs):
        scheduler.step([])
    return fmean(
        job.finish is FinishReason.STOP and trl_sides.is_right(source.decode(job.ids), gold)
        for job, gold in jobs.items()
    )


def race(settings):
    """Each side's steps."""

    def evaluate(side):
        name = sides[side]
        side.steps[-1]["accuracy"] = round(accuracy(Path(folders[name], "weights")), 3)
        side.is_done = side.steps[-1]["accuracy"] >= ACCURACY
        print(name, side.steps[-1], file=sys.stderr, flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        folders = {name: tempfile.mkdtemp(dir=scratch) for name in settings}
        sides = {
            Side(trl_sides.__file__, TURN_S[name], side=name, folder=folders[name], **own): name
            for name, own in settings.items()
        }
        take_turns(sides, evaluate)
    steps = {name: side.steps for side, name in sides.items()}
    print(json.dumps({"settings": settings, **steps}), flush=True)
    return steps


def tuning(args):
    return {name: getattr(args, name) for name in ("micro_batch", "pack_tokens", "dtype")}


def compare_steps(args):
    shared = {"steps": args.steps or 2, "seed": 0, "updates": 1}
    shared |= {"exports": False, **tuning(args)}
    ours, theirs = race(dict.fromkeys(TURN_S, shared)).values()
    speedup = sum(step["s"] for step in theirs) / sum(step["s"] for step in ours)
    memory = ours[-1]["peak_gb"] / theirs[-1]["peak_gb"]
    print(json.dumps({"speedup": round(speedup, 2), "memory": round(memory, 2)}))
    return speedup >= SPEEDUP and memory <= MEMORY


def compare_time_to_accuracy(args):
    print(json.dumps({"accuracy_at_the_start": round(accuracy(), 3)}), flush=True)
    shared = {"steps": args.steps or 16, "exports": True, **tuning(args)}
    schedules = {
        "xdapo": {"updates": 1, "overrides": args.schedule},
        "trl": {"updates": args.trl_updates},
    }
    seconds = {name: [] for name in args.sides}
    for seed in args.seeds:
        raced = race({name: {**shared, **schedules[name], "seed": seed} for name in seconds})
        for name, steps in raced.items():
            # A TRL that has not arrived would take longer, so the ratio is then a lower bound.
            counts = steps[-1].get("accuracy", 0) >= ACCURACY or name == "trl"
            seconds[name].append(round(sum(s["s"] for s in steps)) if counts else math.inf)
    print(json.dumps({"seconds_by_seed": seconds}))
    if len(seconds) == 1:
        return True
    sooner = median(seconds["trl"]) / median(seconds["xdapo"])
    print(json.dumps({"at_least_times_sooner": round(sooner, 2)}))
    return sooner >= SPEEDUP


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figure", choices=["step", "accuracy"], nargs="?", default="step")
    parser.add_argument("--steps", type=int, help="2 for step, and at most 16 for accuracy")
    parser.add_argument("--micro-batch", type=int, default=8, help="TRL's")
    parser.add_argument("--pack-tokens", type=int, default=448, help="xdapo's")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    group = parser.add_argument_group("for accuracy")
    group.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    group.add_argument("--sides", choices=TURN_S, nargs="+", default=list(TURN_S))
    group.add_argument("--schedule", nargs="*", default=[], metavar="key=value", help="xdapo's")
    group.add_argument("--trl-updates", type=int, choices=[1, 2, 4, 8], default=1, help="a batch")
    args = parser.parse_args()
    compare = compare_steps if args.figure == "step" else compare_time_to_accuracy
    return 0 if compare(args) else 1


if __name__ == "__main__":
    sys.exit(main())

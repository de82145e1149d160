"""Trains the demo's model with resting, without it and with no filter, for the same epochs.

python benchmarks/resting.py runs/resting [--seeds 1 2 3]

A third each of the problems are the demo's, sums of one digit, and products that the model cannot
do. Each export is scored greedily, with room to finish, on the demo's held-out problems and on the
same sums in wording that is not trained on. A run that is finished already is only scored.
"""

import argparse
import json
import os
import random
from itertools import combinations
from pathlib import Path

from demo_wording import CONFIG, numbers_in, score_held_out

import xdapo
from xdapo import config as c
from xdapo.data.demo import demo_rows, word_problem
from xdapo.utils.process import prefer_huge_pages

EACH_KIND, EPOCHS, EVAL_TOKENS = 16, 6, 128
FILTERS = {
    "resting": c.DynamicSampling(rest=True, on_exhausted="train"),
    "filter": c.DynamicSampling(on_exhausted="train"),
    "no_filter": None,
}


def problems():
    rng = random.Random(0)
    held_out = {frozenset(numbers_in(row["question"])) for row in demo_rows(held_out=True)}
    small = [pair for pair in combinations(range(1, 10), 2) if frozenset(pair) not in held_out]
    sums = [("+", a, b, a + b) for b, a in rng.sample(small, EACH_KIND)]
    large = rng.sample(list(combinations(range(23, 99), 2)), EACH_KIND)
    sums += [("*", a, b, a * b) for a, b in large]
    rows = [{"question": word_problem(item, rng), "answer": str(item[3])} for item in sums]
    return rows + rng.sample(demo_rows(held_out=False), EACH_KIND)


def score(experiment, path):
    data = experiment.data.replace(max_prompt_tokens=128)
    return score_held_out(experiment.replace(data=data), path, EVAL_TOKENS)


def count(folder):
    """Returns a run's generated tokens, and its trained groups that had right and wrong answers."""
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    marks = {}
    for path in folder.glob("samples/step-*.jsonl"):
        for sample in map(json.loads, path.read_text().splitlines()):
            if sample["fate"] == "trained":
                marks.setdefault(sample["group"], set()).add(sample["correct"])
    return {
        "steps": len(rows),
        "seconds": round(sum(row["time/step_s"] for row in rows)),
        "generated": rows[-1]["tokens/generated"],
        "mixed_groups": sum(len(own) > 1 for own in marks.values()),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the run folders")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    arguments = parser.parse_args()
    os.environ["SIZE"] = "small"
    prefer_huge_pages()
    demo = xdapo.load_config(CONFIG)
    shared = demo.replace(
        steps=None,
        epochs=EPOCHS,
        data=demo.data.replace(train=problems()),
        sampler=demo.sampler.replace(prompts=6, samples=8),
        # The length of a run in epochs is only estimated, and differently for each filter.
        trainer=demo.trainer.replace(lr=1e-5, lr_schedule="constant"),
        evaluator=None,
        checkpoint=c.Checkpoint(every=None),
    )
    print(json.dumps({"run": "base", **score(shared, demo.model.path)}), flush=True)
    for seed in arguments.seeds:
        for name, filter in FILTERS.items():
            folder = arguments.folder / f"{name}-{seed}"
            xdapo.train(shared.replace(filter=filter, seed=seed, work_dir=folder))
            figures = count(folder) | score(shared, folder / "hf" / "final")
            print(json.dumps({"run": name, "seed": seed, **figures}), flush=True)


if __name__ == "__main__":
    main()

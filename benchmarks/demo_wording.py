"""Measures how much of the demo's gain is left in other wording, and with room to finish.

python -m xdapo.launch configs/dapo_math_async.py work_dir=runs/demo
python benchmarks/demo_wording.py runs/demo runs/demo_wording

`xdapo eval` scores the base model and the run's export on two sets: the demo's 96 held-out
problems, and the same 96 sums told twice each in the wordings below, which a model wrote.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
from collections import defaultdict
from itertools import cycle
from pathlib import Path
from statistics import fmean, quantiles

import xdapo
from xdapo import config as c
from xdapo.data.demo import demo_rows

CONFIG = Path(__file__).parents[1] / "configs" / "dapo_math_async.py"
TELLINGS = 2
WORDINGS = {
    "+": (
        "A bus carries {a} passengers. At the next stop {b} people get on. "
        "How many passengers are on the bus?",
        "There are {a} girls and {b} boys in a choir. How many children sing in it?",
        "What is the sum of {a} and {b}?",
        "A shirt costs {a} dollars and a hat costs {b} dollars. What do they cost together?",
        "Priya ran {a} miles on Monday and {b} miles on Tuesday. How far did she run altogether?",
        "A plant was {a} inches tall, then grew {b} inches. How tall is it?",
        "{a} ducks are swimming in a pond when {b} others join them. "
        "How many ducks are in the pond?",
        "Omar is {a} years old. How old will he be in {b} years?",
        "A team scored {a} points in the first half and {b} in the second. "
        "What was its final score?",
        "Add {b} to {a}. What do you get?",
        "A farmer keeps {a} cows and {b} sheep. How many animals is that?",
        "The temperature was {a} degrees and rose by {b} degrees. What is the new temperature?",
        "A baker sold {a} loaves in the morning and {b} in the afternoon. "
        "How many loaves did she sell that day?",
        "One suitcase weighs {a} kilograms and another weighs {b}. Find their combined weight.",
        "Nina read {a} pages before dinner and {b} pages after it. How many pages did she read?",
        "A tank holds {a} liters of water. After {b} liters are poured in, how much does it hold?",
        "How many flowers are in a vase with {a} roses and {b} tulips?",
        "Carlos saved {a} dollars, and his aunt gave him another {b}. "
        "How much money does that make?",
        "A trip takes {a} minutes by train and then {b} minutes on foot. How long is the trip?",
        "Which number is {b} greater than {a}?",
        "Workers planted {a} oaks and {b} pines in a park. How many trees were planted?",
        "Lucy caught {a} fish. Her brother caught {b}. How many fish did the two of them catch?",
        "A parking lot had {a} cars in it before {b} others arrived. How many cars are parked?",
        "Grandma knitted {a} red scarves and {b} blue ones. Count all the scarves she knitted.",
    ),
    "-": (
        "{a} birds sit on a wire, and {b} fly off. How many birds remain?",
        "A rope is {a} meters long. After {b} meters are cut off, how long is it?",
        "What is {a} minus {b}?",
        "Hugo is {a} years old and his sister is {b}. How much older is Hugo?",
        "A toy costs {b} dollars. Rosa pays with {a} dollars. How much change does she get?",
        "Of the {a} students in a class, {b} are absent. How many are present?",
        "A pizza was cut into {a} slices, and the family ate {b}. How many slices were not eaten?",
        "A trail is {a} miles long. A hiker has walked {b} miles. How far must she still go?",
        "Subtract {b} from {a}. What is the result?",
        "A shop stocked {a} bikes and sold {b} of them. How many bikes are still in stock?",
        "The temperature fell by {b} degrees from {a} degrees. What is it after the fall?",
        "There were {a} balloons at a party until {b} popped. How many balloons survived?",
    ),
    "*": (
        "A ticket costs {b} dollars. What do {a} tickets cost?",
        "What is {a} times {b}?",
        "A hall is set with {a} rows of {b} chairs. How many people can sit down?",
        "Ivan swims {b} laps every day. How many laps does he swim in {a} days?",
        "A rug is {a} feet long and {b} feet wide. What is its area in square feet?",
        "Each of {a} children picks {b} berries. How many berries do they pick?",
        "A cyclist rides {b} miles per hour for {a} hours. How far does she go?",
        "Multiply {a} by {b}. What is the product?",
    ),
}


def numbers_in(text):
    return [int(number) for number in re.findall(r"\d+", text)]


def reworded_rows():
    """Returns each held-out sum in two wordings. Those of one operator are used equally often."""
    rng = random.Random(0)
    wordings = {sign: cycle(rng.sample(texts, len(texts))) for sign, texts in WORDINGS.items()}
    rows = []
    for row in demo_rows(held_out=True):
        a, b = numbers_in(row["question"])
        sign = {a * b: "*", a - b: "-", a + b: "+"}[int(row["answer"])]
        for _ in range(TELLINGS):
            wording = next(wordings[sign])
            rows.append(row | {"question": wording.format(a=a, b=b), "wording": wording})
    return rows


def held_out_sets():
    """Returns the held-out sums once in the demo's templates, and once in other wording."""
    return {"demo": demo_rows(held_out=True), "reworded": reworded_rows()[::TELLINGS]}


def score_held_out(experiment, path, max_tokens):
    """Returns a model's greedy figures on each of those sets, with the experiment's prompt."""
    sets = {name: c.EvalSet(data=rows) for name, rows in held_out_sets().items()}
    metrics = xdapo.evaluate(
        experiment.replace(
            model=c.Model(path=path),
            judger=c.MathJudger(extract="last_number"),
            sampler=c.Sampler(max_tokens=max_tokens),
            evaluator=c.Evaluator(sets=sets),
        )
    )
    figures = ("accuracy", "cut_off", "mean_tokens")
    return {name: {key: metrics[f"eval/{name}/{key}"] for key in figures} for name in sets}


def evaluate(model, sets, max_tokens, file):
    """Returns the model's samples by question. An earlier call's file is used again."""
    if not file.exists():
        overrides = [
            f"model.path={model}",
            f"work_dir={file.parent}",
            f"sampler.max_tokens={max_tokens}",
            "data.max_prompt_tokens=128",
            *(f"evaluator.sets.{name}.data={file.parent / name}.jsonl" for name in sets),
        ]
        command = [sys.executable, "-c", "from xdapo.cli import main; raise SystemExit(main())"]
        subprocess.run(
            [*command, "eval", CONFIG, *overrides, "--samples", file],
            env=os.environ | {"SIZE": "small"},
            stdout=subprocess.DEVNULL,
            check=True,
        )
    samples = map(json.loads, file.read_text().splitlines())
    return {sample["problem"]: sample for sample in samples}


def paired_interval(rows, gains):
    """Returns a 95% bootstrap interval for the mean gain.

    Problems of one wording tend to succeed together, so whole wordings are resampled. The demo's
    templates are fixed, so its problems are resampled singly.
    """
    clusters = defaultdict(list)
    for row, gain in zip(rows, gains, strict=True):
        clusters[row.get("wording", row["question"])].append(gain)
    rng, pool = random.Random(0), list(clusters.values())
    means = [
        fmean(gain for cluster in rng.choices(pool, k=len(pool)) for gain in cluster)
        for _ in range(10_000)
    ]
    cuts = quantiles(means, n=40)
    return [cuts[0], cuts[-1]]


MEASURES = {
    "accuracy": lambda sample: sample["correct"],
    # The judger reads only the last number, so it rejects a right answer that is followed by more.
    "gold_anywhere": lambda sample: int(sample["gold"]) in numbers_in(sample["response"]),
    "cut_off": lambda sample: sample["finish"] == "length",
    "mean_tokens": lambda sample: sample["tokens"],
}


def compare(rows, base, trained):
    figures = {}
    for name, measure in MEASURES.items():
        before = [measure(base[row["question"]]) for row in rows]
        after = [measure(trained[row["question"]]) for row in rows]
        gains = [new - old for old, new in zip(before, after, strict=True)]
        figures[name] = {
            "base": fmean(before),
            "trained": fmean(after),
            "difference": fmean(gains),
            "interval": paired_interval(rows, gains),
        }
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the folder of a finished demo run")
    parser.add_argument("folder", type=Path, help="for this run's problem sets and responses")
    parser.add_argument("--max-tokens", type=int, default=256)
    args = parser.parse_args()

    sets = {"demo": demo_rows(held_out=True), "reworded": reworded_rows()}
    args.folder.mkdir(parents=True, exist_ok=True)
    for name, rows in sets.items():
        (args.folder / f"{name}.jsonl").write_text("".join(json.dumps(r) + "\n" for r in rows))

    experiment = json.loads((args.run / "config.json").read_text())["experiment"]
    models = {"base": experiment["model"]["path"], "trained": args.run / "hf" / "final"}
    base, trained = (
        evaluate(model, sets, args.max_tokens, args.folder / f"{name}-{args.max_tokens}.jsonl")
        for name, model in models.items()
    )
    for name, rows in sets.items():
        print(json.dumps({"set": name, "problems": len(rows), **compare(rows, base, trained)}))


if __name__ == "__main__":
    main()

"""Checks finished demo runs, scores their exports with plain transformers, and draws the curve.

for seed in 123 1 2; do
    WORK_DIR=runs/seed$seed python -m xdapo.launch configs/dapo_math_async.py seed=$seed
done
python benchmarks/demo_curve.py runs/seed123 runs/seed1 runs/seed2 --plot docs/demo.png
"""

import argparse
import json
import re
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

from xdapo.data.demo import demo_rows

PLACES = ("trained", "filtered", "expired", "failed", "pending")


def plain_accuracy(folder, experiment, must_stop=True):
    """Greedy `generate` on the held-out problems, with none of xdapo's engine or judger."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    rows, system = demo_rows(held_out=True), experiment["data"]["system"]
    chats = [
        [{"role": "system", "content": system}, {"role": "user", "content": row["question"]}]
        for row in rows
    ]
    prompts = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    limit = experiment["sampler"]["max_tokens"]
    outputs = model.generate(**prompts, max_new_tokens=limit, do_sample=False)
    right = 0
    for row, ids in zip(rows, outputs[:, prompts["input_ids"].shape[1] :], strict=True):
        numbers = re.findall(r"-?\d+", tokenizer.decode(ids, skip_special_tokens=True))
        counts = tokenizer.eos_token_id in ids or not must_stop
        right += counts and numbers[-1:] == [row["answer"]]
    return right / len(rows)


def summarise(folder):
    experiment = json.loads((folder / "config.json").read_text())["experiment"]
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    steps, start = rows[1:], experiment["model"]["path"]
    return {
        "seed": experiment["seed"],
        "accuracy": {row["step"]: row["eval/accuracy"] for row in rows if "eval/accuracy" in row},
        "sampled_accuracy": {row["step"]: row["rollout/accuracy"] for row in steps},
        "cut_off": [rows[0]["eval/cut_off"], rows[-1]["eval/cut_off"]],
        "mean_tokens": [rows[0]["eval/mean_tokens"], rows[-1]["eval/mean_tokens"]],
        "start_with_cut_off_answers": plain_accuracy(start, experiment, must_stop=False),
        "plain_transformers_accuracy": plain_accuracy(folder / "hf/final", experiment),
        "samples_spanning_versions": sum(row["rollout/resumed"] for row in steps),
        "oldest_token": max(row["staleness/max"] for row in steps),
        "largest_fresh_mismatch": max(row["mismatch/fresh_abs_mean"] or 0 for row in steps),
        "steps_with_no_fresh_token": sum(row["mismatch/fresh_abs_mean"] is None for row in steps),
        "ledger_adds_up": all(
            row["tokens/generated"] == sum(row[f"tokens/{place}"] for place in PLACES)
            for row in steps
        ),
    }


def plot(summaries, path):
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(6, 3), layout="constrained")
    axes = figure.subplots()
    for summary in summaries:
        held_out, sampled = summary["accuracy"], summary["sampled_accuracy"]
        # A step samples with the weights of the step before. One may need no new rollout.
        sampled = {step - 1: value for step, value in sampled.items() if value is not None}
        [line] = axes.plot(list(sampled), list(sampled.values()), linewidth=1, alpha=0.6)
        style = {"color": line.get_color(), "label": f"seed {summary['seed']}"}
        axes.scatter(list(held_out), list(held_out.values()), zorder=3, **style)
    axes.set(xlabel="steps trained", ylabel="accuracy", ylim=(0, 1))
    axes.set_title("dots: held-out, greedy; lines: training problems, sampled", fontsize=10)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=130)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    summaries = [summarise(folder) for folder in args.runs]
    print(*map(json.dumps, summaries), sep="\n")
    if args.plot:
        plot(summaries, args.plot)


if __name__ == "__main__":
    main()

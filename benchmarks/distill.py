"""Times configs/distill.py, and scores the student and the teacher with plain transformers.

python benchmarks/distill.py runs/distill [key=value ...]

The sets are the demo's held-out problems, and the same sums in wording that is not trained on. The
KL is exact over the vocabulary, at each token of responses that the student samples. Accuracy is
greedy, by the last number. The folder of a finished run is only scored.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean, stdev

import torch
from demo_wording import TELLINGS, reworded_rows
from transformers import AutoModelForCausalLM, AutoTokenizer

import xdapo
from xdapo import config as c
from xdapo.data.demo import demo_rows

CONFIG = Path(__file__).parents[1] / "configs" / "distill.py"
KL_TOKENS, ANSWER_TOKENS = 64, 256


@torch.no_grad()
def kl_to_teacher(student, teacher, tokenizer, system, rows):
    """Returns the mean KL of a sampled token in nats, with its standard error over responses."""
    start = [{"role": "system", "content": system}] if system else []
    conversations = [[*start, {"role": "user", "content": row["question"]}] for row in rows]
    prompts = tokenizer.apply_chat_template(
        conversations, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    torch.manual_seed(0)
    settings = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0}
    outputs = student.generate(**prompts, **settings, max_new_tokens=KL_TOKENS)
    width, sums, counts = prompts["input_ids"].shape[1], [], []
    for output, mask in zip(outputs.tolist(), prompts["attention_mask"], strict=True):
        response = output[width:]
        if tokenizer.eos_token_id in response:
            response = response[: response.index(tokenizer.eos_token_id) + 1]
        ids = torch.tensor([output[width - int(mask.sum()) : width] + response[:-1]])
        own, its = (
            model(ids, logits_to_keep=len(response)).logits[0].log_softmax(-1)
            for model in (student, teacher)
        )
        sums.append((own.exp() * (own - its)).sum().item())
        counts.append(len(response))
    kl = sum(sums) / sum(counts)
    residuals = [total - kl * count for total, count in zip(sums, counts, strict=True)]
    return {"kl": kl, "kl_error": stdev(residuals) / fmean(counts) / len(rows) ** 0.5}


def accuracies(experiment, path, sets):
    """Returns `xdapo.evaluate`'s figures for each set."""
    evaluated = {name: c.EvalSet(data=rows) for name, rows in sets.items()}
    metrics = xdapo.evaluate(
        experiment.replace(
            model=c.Model(path=path),
            teacher=None,
            judger=c.MathJudger(extract="last_number"),
            sampler=c.Sampler(max_tokens=ANSWER_TOKENS),
            evaluator=c.Evaluator(sets=evaluated),
        )
    )
    figures = ("accuracy", "cut_off", "mean_tokens")
    return {name: {key: metrics[f"eval/{name}/{key}"] for key in figures} for name in sets}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="the run folder")
    parser.add_argument("overrides", nargs="*", help="the config's, as key=value")
    arguments = parser.parse_args()
    os.environ |= {"SIZE": "small", "WORK_DIR": str(arguments.folder)}

    is_new, start = not (arguments.folder / "config.json").exists(), time.monotonic()
    subprocess.run([sys.executable, "-m", "xdapo.launch", CONFIG, *arguments.overrides], check=True)
    print(json.dumps({"seconds": round(time.monotonic() - start) if is_new else None}), flush=True)

    experiment = xdapo.load_config(CONFIG, *arguments.overrides)
    sets = {"demo": demo_rows(held_out=True), "reworded": reworded_rows()[::TELLINGS]}
    paths = {
        "before": experiment.model.path,
        "after": str(arguments.folder / "hf" / "final"),
        "teacher": experiment.teacher.path,
    }
    tokenizer = AutoTokenizer.from_pretrained(paths["before"], padding_side="left")
    teacher = AutoModelForCausalLM.from_pretrained(paths["teacher"], dtype="float32")
    for name, path in paths.items():
        figures = accuracies(experiment, path, sets)
        if name != "teacher":
            student = AutoModelForCausalLM.from_pretrained(path, dtype="float32")
            for set_name, rows in sets.items():
                figures[set_name] |= kl_to_teacher(
                    student, teacher, tokenizer, experiment.data.system, rows
                )
        print(json.dumps({name: figures}), flush=True)


if __name__ == "__main__":
    main()

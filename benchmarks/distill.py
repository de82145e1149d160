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
from demo_wording import held_out_sets, score_held_out
from transformers import AutoModelForCausalLM, AutoTokenizer

import xdapo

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
    paths = {
        "before": experiment.model.path,
        "after": str(arguments.folder / "hf" / "final"),
        "teacher": experiment.teacher.path,
    }
    tokenizer = AutoTokenizer.from_pretrained(paths["before"], padding_side="left")
    teacher = AutoModelForCausalLM.from_pretrained(paths["teacher"], dtype="float32")
    for name, path in paths.items():
        figures = score_held_out(experiment, path, ANSWER_TOKENS)
        if name != "teacher":
            student = AutoModelForCausalLM.from_pretrained(path, dtype="float32")
            for set_name, rows in held_out_sets().items():
                figures[set_name] |= kl_to_teacher(
                    student, teacher, tokenizer, experiment.data.system, rows
                )
        print(json.dumps({name: figures}), flush=True)


if __name__ == "__main__":
    main()

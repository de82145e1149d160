"""Seconds a step of xdapo and of TRL's GRPOTrainer on the same workload, in one run.

    pip install ".[bench]" && python benchmarks/versus_trl.py [--steps 2]

Both train SmolLM2-135M-Instruct in fp32 on the CPU, on the same word problems in the same order:
8 prompts x 8 samples of up to 48 tokens at temperature 1, the same rewards with an overlong buffer
of 24, the DAPO loss, one AdamW update a step at 2e-5, and no dynamic sampling. Each side runs in a
process of its own, one after the other. Loading and saving are not timed.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

from xdapo import config as c
from xdapo.config.loading import LoadedConfig
from xdapo.data.problems import read_problems
from xdapo.data.sampler import ProblemSampler
from xdapo.judge.extract import last_number
from xdapo.judge.scorer import overlong_penalty

TARGET = 2.0
TRL_MICRO_BATCH = 16


def workload(steps, folder):
    return c.Experiment(
        name="versus_trl",
        steps=steps,
        work_dir=folder,
        model=c.Model(path="HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32"),
        data=c.Data(train="demo", system="Solve the problem.", max_prompt_tokens=64),
        resources=c.Resources(device="cpu"),
        engine=c.Embedded(max_requests=64),
        sampler=c.Sampler(prompts=8, samples=8, max_tokens=48, temperature=1.0),
        schedule=c.Synchronous(),
        filter=None,
        judger=c.MathJudger(extract="last_number"),
        overlong=c.Overlong(buffer_tokens=24),
        loss=c.PolicyLoss(dual_clip=None, tis_cap=None),
        trainer=c.Trainer(lr=2e-5, pack_tokens=1024, activation_checkpointing=False),
        evaluator=None,
    )


def run_xdapo(experiment):
    from xdapo.pipeline import train

    train(LoadedConfig(experiment, None, []))
    lines = Path(experiment.work_dir, "metrics.jsonl").read_text().splitlines()
    rows = [json.loads(line) for line in lines]
    return [row["time/step_s"] for row in rows], [row["rollout/mean_tokens"] for row in rows]


def run_trl(experiment):
    from datasets import Dataset
    from transformers import AutoTokenizer, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    sampler, settings = experiment.sampler, experiment.trainer
    draws = ProblemSampler(read_problems("demo", experiment.data), sampler, experiment.seed, None)
    problems = [draws.draw().problem for _ in range(experiment.steps * sampler.prompts)]
    stop = AutoTokenizer.from_pretrained(experiment.model.path).eos_token_id
    seconds, lengths = [], []

    def reward(completions, completion_ids, answer, **_):
        lengths.append(fmean(map(len, completion_ids)))
        return [
            (1.0 if ids[-1] == stop and last_number(text[0]["content"]) == gold else -1.0)
            + overlong_penalty(experiment.overlong, len(ids), sampler.max_tokens)
            for text, ids, gold in zip(completions, completion_ids, answer, strict=True)
        ]

    class Stopwatch(TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.started = time.perf_counter()

        def on_step_end(self, *_, **__):
            seconds.append(time.perf_counter() - self.started)

    arguments = GRPOConfig(
        output_dir=experiment.work_dir,
        max_steps=experiment.steps,
        per_device_train_batch_size=TRL_MICRO_BATCH,
        gradient_accumulation_steps=sampler.prompts * sampler.samples // TRL_MICRO_BATCH,
        num_generations=sampler.samples,
        max_completion_length=sampler.max_tokens,
        temperature=sampler.temperature,
        loss_type="dapo",
        epsilon=experiment.loss.clip_low,
        epsilon_high=experiment.loss.clip_high,
        beta=0.0,
        learning_rate=settings.lr,
        lr_scheduler_type="constant",
        adam_beta2=settings.betas[1],
        weight_decay=settings.weight_decay,
        # TRL's defaults of bf16 and checkpointing are both slower on a CPU.
        bf16=False,
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": "float32"},
        use_cpu=True,
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
    )
    data = Dataset.from_list([{"prompt": p.messages, "answer": p.answer} for p in problems])
    GRPOTrainer(
        model=experiment.model.path,
        reward_funcs=reward,
        args=arguments,
        train_dataset=data,
        callbacks=[Stopwatch()],
    ).train()
    return seconds, lengths


def measure(side, steps):
    with tempfile.TemporaryDirectory() as folder:
        seconds, lengths = {"xdapo": run_xdapo, "trl": run_trl}[side](workload(steps, folder))
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return {"step_s": seconds, "mean_response_tokens": lengths, "peak_gb": peak / 1e9}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--side", choices=["xdapo", "trl"], help="measure only this one")
    args = parser.parse_args()
    if args.side:
        print("\n" + json.dumps(measure(args.side, args.steps)))
        return 0
    results = {}
    for side in ("xdapo", "trl"):
        command = [sys.executable, __file__, "--side", side, "--steps", str(args.steps)]
        output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        results[side] = json.loads(output.splitlines()[-1])
    speedup = fmean(results["trl"]["step_s"]) / fmean(results["xdapo"]["step_s"])
    print(json.dumps({**results, "speedup": round(speedup, 2)}, indent=2))
    return 0 if speedup >= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())

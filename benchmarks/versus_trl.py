"""Seconds a step of xdapo and of TRL's GRPOTrainer on the same workload, in one run.

    pip install ".[bench]" && python benchmarks/versus_trl.py [--steps 2]

Both train SmolLM2-135M-Instruct in fp32 on the CPU, on the same one-step word problems (numbers up
to 40) in the same order: 8 prompts x 8 samples of up to 48 tokens at temperature 1, the same
rewards with an overlong buffer of 24, the DAPO loss, one AdamW update a step at 2e-5, and no
dynamic sampling. Loading and saving are not timed.

A shared machine's speed drifts from minute to minute, so the two processes take turns of a few
seconds, each suspended during the other's, and a step's time is the sum of its own turns.
"""

import argparse
import json
import operator
import random
import resource
import select
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

from xdapo import config as c
from xdapo.cli import prefer_huge_pages
from xdapo.config.loading import LoadedConfig
from xdapo.data.demo import tell
from xdapo.data.problems import read_problems
from xdapo.data.sampler import ProblemSampler
from xdapo.judge.extract import last_number
from xdapo.judge.scorer import overlong_penalty

TARGET = 2.0
TRL_MICRO_BATCH = 16
TURN_S = {"xdapo": 2.0, "trl": 2.0 * TARGET}  # so that both end at about the same time


def tell_parent(message):
    print(f"\n@{json.dumps(message)}", flush=True)


def write_problems(path):
    rng, signs = random.Random(0), {"+": operator.add, "-": operator.sub, "*": operator.mul}
    with path.open("w") as file:
        for _ in range(500):
            sign, (b, a) = rng.choice(list(signs)), sorted(rng.sample(range(2, 41), 2))
            answer = signs[sign](a, b)
            question = tell((sign, a, b, answer), rng)
            print(json.dumps({"question": question, "answer": answer}), file=file)
    return path


def workload(steps, folder):
    return c.Experiment(
        name="versus_trl",
        steps=steps,
        work_dir=folder,
        model=c.Model(path="HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32"),
        data=c.Data(
            train=write_problems(Path(folder, "problems.jsonl")),
            system="Solve the problem.",
            max_prompt_tokens=64,
        ),
        resources=c.Resources(device="cpu"),
        engine=c.Embedded(max_requests=64),
        sampler=c.Sampler(prompts=8, samples=8, max_tokens=48, temperature=1.0),
        schedule=c.Synchronous(),
        filter=None,
        judger=c.MathJudger(extract="last_number"),
        overlong=c.Overlong(buffer_tokens=24),
        loss=c.PolicyLoss(dual_clip=None, tis_cap=None),
        trainer=c.Trainer(lr=2e-5, pack_tokens=2048, activation_checkpointing=False),
        evaluator=None,
    )


def run_xdapo(experiment):
    prefer_huge_pages()  # as its command line does
    from xdapo.agent.producer import Producer
    from xdapo.pipeline import train
    from xdapo.run import Run

    def announcing(method, message):
        return lambda *args: tell_parent(message) or method(*args)

    Producer.next_batch = announcing(Producer.next_batch, "begin")
    Run.finish_step = announcing(Run.finish_step, "end")
    train(LoadedConfig(experiment, None, []))
    lengths, mixed = [], []
    for path in sorted(Path(experiment.work_dir, "samples").iterdir()):
        samples = [json.loads(line) for line in path.read_text().splitlines()]
        lengths.append(fmean(sample["tokens"] for sample in samples))
        rewards = [group for group, _ in {(s["group"], s["reward"]) for s in samples}]
        mixed.append(len({group for group in rewards if rewards.count(group) > 1}))
    return {"mean_response_tokens": lengths, "groups_with_an_advantage": mixed}


def run_trl(experiment):
    from datasets import Dataset
    from transformers import AutoTokenizer, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    sampler, settings = experiment.sampler, experiment.trainer
    draws = ProblemSampler(
        read_problems(experiment.data.train, experiment.data), sampler, experiment.seed, None
    )
    problems = [draws.draw().problem for _ in range(experiment.steps * sampler.prompts)]
    stop = AutoTokenizer.from_pretrained(experiment.model.path).eos_token_id
    lengths = []

    def reward(completions, completion_ids, answer, **_):
        lengths.append(fmean(map(len, completion_ids)))
        return [
            (1.0 if ids[-1] == stop and last_number(text[0]["content"]) == gold else -1.0)
            + overlong_penalty(experiment.overlong, len(ids), sampler.max_tokens)
            for text, ids, gold in zip(completions, completion_ids, answer, strict=True)
        ]

    class Stopwatch(TrainerCallback):
        def on_step_begin(self, *_, **__):
            tell_parent("begin")

        def on_step_end(self, *_, **__):
            tell_parent("end")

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
    return {"mean_response_tokens": lengths}


def work(name, steps):
    with tempfile.TemporaryDirectory() as folder:
        report = {"xdapo": run_xdapo, "trl": run_trl}[name](workload(steps, folder))
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    tell_parent({**report, "peak_gb": round(peak / 1e9, 2)})


class Side:
    """A process that runs only during its turns, with a clock that does the same."""

    def __init__(self, name, steps):
        command = [sys.executable, __file__, "--side", name, "--steps", str(steps)]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0)
        self.process.send_signal(signal.SIGSTOP)
        self.clock, self.began, self.result = 0.0, 0.0, {"step_s": []}

    def take_turn(self, seconds):
        self.process.send_signal(signal.SIGCONT)
        started = time.perf_counter()
        while (left := started + seconds - time.perf_counter()) > 0:
            if select.select([self.process.stdout], [], [], left)[0]:
                if not (line := self.process.stdout.readline()):
                    self.process.wait()
                    break
                if line.startswith(b"@"):
                    self.hear(json.loads(line[1:]), self.clock + time.perf_counter() - started)
        self.process.send_signal(signal.SIGSTOP)
        self.clock += time.perf_counter() - started

    def hear(self, message, now):
        if message == "begin":
            self.began = now
        elif message == "end":
            self.result["step_s"].append(round(now - self.began, 1))
        else:
            self.result |= message


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--side", choices=list(TURN_S), help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.side:
        return work(args.side, args.steps)
    sides = {name: Side(name, args.steps) for name in TURN_S}
    try:
        while running := [name for name, side in sides.items() if side.process.poll() is None]:
            for name in running:
                sides[name].take_turn(TURN_S[name])
                if sides[name].process.returncode:
                    return f"the {name} side failed"
    finally:
        for side in sides.values():
            side.process.kill()
    results = {name: side.result for name, side in sides.items()}
    speedup = fmean(results["trl"]["step_s"]) / fmean(results["xdapo"]["step_s"])
    print(json.dumps({**results, "speedup": round(speedup, 2)}))
    return 0 if speedup >= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())

"""The workload of versus_trl.py, and the process that trains it with xdapo or with TRL.

SmolLM2-135M-Instruct on the CPU, on one-step word problems (numbers up to 40, factors up
to 12) in the same order: 8 prompts x 8 samples of up to 48 tokens at temperature 1, the same
rewards with an overlong buffer of 24, the DAPO loss, and AdamW at 2e-5. Both get huge pages.
"""

import json
import operator
import random
import sys
from itertools import combinations
from pathlib import Path
from statistics import fmean

from peak import peak_bytes
from turns import tell_parent

from xdapo import config as c
from xdapo.config.overrides import apply_overrides
from xdapo.data.demo import word_problem
from xdapo.data.problems import read_problems
from xdapo.data.sampler import ProblemSampler
from xdapo.judge.math.extract import last_number
from xdapo.judge.math.plain import plain_number
from xdapo.judge.scorer import overlong_penalty
from xdapo.utils.process import prefer_huge_pages

MODEL, SYSTEM, MAX_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", "Solve the problem.", 48
SIGNS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
FIRST_EVALUATED = 4  # step; an evaluation takes as long as a late step
LARGEST = {"+": 40, "-": 40, "*": 12}  # with larger factors, the model stays below 60%


def problems():
    """500 to train on, and 96 whose sums are in none of those."""
    rng, pools = random.Random(0), {}
    for sign, largest in LARGEST.items():
        pairs = list(combinations(range(2, largest + 1), 2))
        rng.shuffle(pairs)
        pools[sign] = pairs[len(pairs) // 3 :], pairs[: len(pairs) // 3]

    def draw(part):
        b, a = rng.choice(pools[sign := rng.choice(list(SIGNS))][part])
        answer = SIGNS[sign](a, b)
        return {"question": word_problem((sign, a, b, answer), rng), "answer": answer}

    return [draw(0) for _ in range(500)], [draw(1) for _ in range(96)]


def is_right(text, answer):
    return plain_number(last_number(text) or "") == int(answer)


def workload(folder, steps, seed, updates, dtype, pack_tokens):
    path = Path(folder, "problems.jsonl")
    path.write_text("".join(f"{json.dumps(row)}\n" for row in problems()[0]))
    return c.Experiment(
        name="versus_trl",
        steps=steps,
        seed=seed,
        work_dir=Path(folder, "run"),
        model=c.Model(path=MODEL, dtype=dtype),
        data=c.Data(train=path, system=SYSTEM, max_prompt_tokens=64),
        resources=c.Resources(device="cpu"),
        engine=c.Embedded(max_requests=64),
        sampler=c.Sampler(prompts=8, samples=8, max_tokens=MAX_TOKENS, temperature=1.0),
        schedule=c.Synchronous(),
        filter=None,
        judger=c.MathJudger(extract="last_number"),
        overlong=c.Overlong(buffer_tokens=24),
        loss=c.PolicyLoss(dual_clip=None, tis_cap=None, chunk_tokens=pack_tokens),
        trainer=c.Trainer(
            lr=2e-5, updates=updates, pack_tokens=pack_tokens, activation_checkpointing=False
        ),
        evaluator=None,
        checkpoint=c.Checkpoint(every=None),
    )


def end_step(length):
    tell_parent("end", response_tokens=round(length, 1), peak_gb=round(peak_bytes() / 1e9, 2))


def run_xdapo(experiment, export, **_):
    from xdapo import train
    from xdapo.orchestrator.loop import Orchestrator
    from xdapo.orchestrator.producer import Producer

    next_batch, finish_step = Producer.next_batch, Orchestrator._finish_step

    async def finish(run, batch, metrics):
        trained = [group for update in batch.minibatches for group, _ in update]
        lengths = [len(rollout.ids) for group in trained for rollout in group.rollouts]
        await finish_step(run, batch, metrics)
        end_step(fmean(lengths))
        if export and run.step >= FIRST_EVALUATED:
            await run._runtime.trainer.export(export)
            tell_parent("saved")

    Producer.next_batch = lambda producer: tell_parent("begin") or next_batch(producer)
    Orchestrator._finish_step = finish
    train(experiment)


def run_trl(experiment, export, micro_batch):
    from datasets import Dataset
    from transformers import AutoTokenizer, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    sampler, settings = experiment.sampler, experiment.trainer
    draws = ProblemSampler(
        read_problems(experiment.data.train, experiment.data), sampler, experiment.seed, None
    )
    drawn = [draws.draw().problem for _ in range(experiment.steps * sampler.prompts)]
    stop, lengths = AutoTokenizer.from_pretrained(MODEL).eos_token_id, []

    def reward(completions, completion_ids, answer, **_):
        lengths.append(fmean(map(len, completion_ids)))
        return [
            (1.0 if ids[-1] == stop and is_right(text[0]["content"], gold) else -1.0)
            + overlong_penalty(experiment.overlong, len(ids), sampler.max_tokens)
            for text, ids, gold in zip(completions, completion_ids, answer, strict=True)
        ]

    class Stopwatch(TrainerCallback):
        """TRL's steps are updates."""

        def on_step_begin(self, _, state, *__, **___):
            if state.global_step % settings.updates == 0:
                tell_parent("begin")

        def on_step_end(self, _, state, *__, model, **___):
            if state.global_step % settings.updates == 0:
                end_step(lengths[-1])
                if export and len(lengths) >= FIRST_EVALUATED:
                    model.save_pretrained(export)
                    tell_parent("saved")

    responses = sampler.prompts * sampler.samples
    micro_batch = min(micro_batch, responses // settings.updates)
    arguments = GRPOConfig(
        output_dir=str(experiment.work_dir),
        seed=experiment.seed,
        max_steps=experiment.steps * settings.updates,
        per_device_train_batch_size=micro_batch,
        steps_per_generation=responses // micro_batch,
        gradient_accumulation_steps=responses // micro_batch // settings.updates,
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
        bf16=experiment.model.dtype == "bfloat16",  # over fp32 weights, as in xdapo
        gradient_checkpointing=False,  # TRL's default is on, which is slower
        model_init_kwargs={"dtype": "float32"},
        use_cpu=True,
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
    )
    data = Dataset.from_list([{"prompt": p.messages, "answer": p.answer} for p in drawn])
    GRPOTrainer(
        model=MODEL,
        reward_funcs=reward,
        args=arguments,
        train_dataset=data,
        callbacks=[Stopwatch()],
    ).train()


def main(side, folder, exports, micro_batch, overrides=(), **settings):
    prefer_huge_pages()  # as xdapo's command line does
    export = Path(folder, "weights") if exports else None
    run = {"xdapo": run_xdapo, "trl": run_trl}[side]
    changes = [tuple(text.split("=", 1)) for text in overrides]
    run(apply_overrides(workload(folder, **settings), changes), export, micro_batch=micro_batch)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))

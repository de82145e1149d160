"""On-policy distillation: the model writes, and a larger one scores each of its tokens.

    python -m xdapo.launch configs/distill.py [key=value ...]

MODEL_PATH, TEACHER_PATH, DATA_PATH and WORK_DIR override what is here. SIZE picks full or small.
The data needs only prompts, since nothing is judged.
"""

import os
from importlib.util import find_spec

from xdapo import config as c

env = os.environ.get

full = c.Experiment(
    name="distill",
    steps=150,
    model=c.Model(path="Qwen/Qwen3-1.7B"),
    teacher=c.Teacher(path=env("TEACHER_PATH") or "Qwen/Qwen3-8B"),
    judger=None,
    data=c.Data(max_prompt_tokens=2048),
    resources=c.Resources(nodes=env("WORLD_SIZE") or 1, workers_per_node="all"),
    engine=(
        c.VLLM(max_requests=1024, memory_fraction="auto", tensor_parallel="auto")
        if find_spec("vllm")
        else c.Embedded(max_requests=1024, memory_fraction="auto")
    ),
    # Every token has a signal of its own, so one sample for each prompt is enough.
    sampler=c.Sampler(prompts=512, samples=1, max_tokens=4096, temperature=1.0),
    schedule=c.Colocated(oversample=0.2, partial_rollouts=True, max_staleness=1),
    trainer=c.Trainer(lr=1e-5, updates=4, pack_tokens=16384),
    evaluator=None,
    checkpoint=c.Checkpoint(every=10, export_every=50),
)

small = full.replace(
    steps=48,
    model=c.Model(path="HuggingFaceTB/SmolLM2-135M-Instruct"),
    teacher=c.Teacher(path=env("TEACHER_PATH") or "HuggingFaceTB/SmolLM2-360M-Instruct"),
    data=c.Data(train="demo", system="Answer in one sentence.", max_prompt_tokens=256),
    resources=full.resources.replace(workers_per_node=1),
    engine=c.Embedded(max_requests=64),
    sampler=c.Sampler(prompts=16, samples=1, max_tokens=48, temperature=1.0),
    trainer=c.Trainer(
        lr=3e-5, lr_schedule="linear", pack_tokens=2048, activation_checkpointing=False
    ),
    checkpoint=c.Checkpoint(every=None),
)

experiment = c.by_size(full=full, small=small)

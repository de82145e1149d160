"""Synchronous GRPO on maths problems: the on-policy baseline to compare DAPO with.

    python -m xdapo.launch configs/grpo_math_sync.py [key=value ...]

MODEL_PATH, DATA_PATH, EVAL_DATA_PATH and WORK_DIR override what is here. SIZE picks full or small.
"""

import os
from importlib.util import find_spec

from xdapo import config as c

# No filter, no length penalty, a symmetric clip, and the mean of each response's token mean.
full = c.Experiment(
    name="grpo_math_sync",
    steps=500,
    seed=123,
    resources=c.Resources(nodes=os.environ.get("WORLD_SIZE") or 1, workers_per_node="all"),
    engine=(
        c.VLLM(max_requests=2048, memory_fraction="auto", tensor_parallel="auto")
        if find_spec("vllm")
        else c.Embedded(max_requests=2048, memory_fraction="auto")
    ),
    sampler=c.Sampler(prompts=512, samples=16, max_tokens=8192),
    schedule=c.Synchronous(),
    filter=None,
    loss=c.PolicyLoss(type="grpo", clip_low=0.2, clip_high=0.2, dual_clip=None, tis_cap=None),
    trainer=c.Trainer(lr=1e-6, updates=16),
    checkpoint=c.Checkpoint(export_every=50),
)

is_demo = (os.environ.get("DATA_PATH") or "demo") == "demo"
prompt_tokens, response_tokens = (64, 24) if is_demo else (256, 192)

small = full.replace(
    steps=6,
    model=c.Model(path="HuggingFaceTB/SmolLM2-135M-Instruct"),
    data=c.Data(
        train="demo", system="Answer in one sentence.", max_prompt_tokens=prompt_tokens, holdout=48
    ),
    resources=full.resources.replace(workers_per_node=1),
    engine=c.Embedded(max_requests=96),
    sampler=c.Sampler(prompts=10, samples=5, max_tokens=response_tokens, temperature=0.7),
    judger=c.MathJudger(extract="last_number"),
    trainer=c.Trainer(
        lr=2e-5, lr_schedule="linear", pack_tokens=2048, activation_checkpointing=False
    ),
    evaluator=c.Evaluator(every=None),
)

experiment = c.by_size(full=full, small=small)

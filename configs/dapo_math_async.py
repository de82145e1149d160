"""Asynchronous DAPO on maths problems: over-sampling, partial rollouts and dynamic sampling.

    python -m xdapo.launch configs/dapo_math_async.py [key=value ...]

MODEL_PATH, DATA_PATH, EVAL_DATA_PATH and WORK_DIR override what is here. SIZE picks full or small.
"""

import os
from importlib.util import find_spec

from xdapo import config as c

env = os.environ.get

# XTuner's asynchronous recipe, with dynamic sampling and truncated importance sampling added.
full = c.Experiment(
    name="dapo_math_async",
    steps=500,
    seed=123,
    data=c.Data(max_prompt_tokens=2048),
    resources=c.Resources(nodes=env("WORLD_SIZE") or 1, workers_per_node="all"),
    engine=(
        c.VLLM(max_requests=2048, memory_fraction="auto", tensor_parallel="auto")
        if find_spec("vllm")
        else c.Embedded(max_requests=2048, memory_fraction="auto")
    ),
    sampler=c.Sampler(prompts=512, samples=16, max_tokens=8192, temperature=1.0),
    schedule=c.Colocated(oversample=0.2, partial_rollouts=True, max_staleness=1, tail_batch=256),
    filter=c.DynamicSampling(max_batches=30),
    judger=c.MathJudger(),
    overlong=c.Overlong(buffer_tokens=4096, penalty=1.0),
    loss=c.PolicyLoss(
        clip_low=0.2,
        clip_high=0.28,
        dual_clip=10.0,
        tis_cap=2.0,
        mode=env("LOSS_MODE") or "chunk",
        chunk_tokens=512,
    ).replace(type=env("LOSS_TYPE") or "vanilla"),  # which brings its own clips, if it has any
    trainer=c.Trainer(
        lr=1e-6,
        betas=(0.9, 0.95),
        weight_decay=0.1,
        updates=16,
        pack_tokens=32768,
        sequence_parallel=env("SP_SIZE") or 1,
        routing_replay=env("ENABLE_RETURN_ROUTED_EXPERTS") or False,
    ),
    evaluator=c.Evaluator(every=5),
    checkpoint=c.Checkpoint(every=10, export_every=50),
)

# The same pipeline on a laptop. The demo's problems are one line long. Real ones need more room,
# and this model so rarely solves one that a small batch takes long enough to fill.
is_demo = (env("DATA_PATH") or "demo") == "demo"
prompt_tokens, response_tokens, prompts, samples = (64, 24, 6, 5) if is_demo else (256, 192, 2, 8)

small = full.replace(
    steps=6,
    model=c.Model(path="HuggingFaceTB/SmolLM2-135M-Instruct"),
    data=c.Data(
        train="demo", system="Answer in one sentence.", max_prompt_tokens=prompt_tokens, holdout=48
    ),
    resources=full.resources.replace(workers_per_node=1),
    engine=c.Embedded(max_requests=96),
    sampler=c.Sampler(
        prompts=prompts, samples=samples, max_tokens=response_tokens, temperature=0.7
    ),
    schedule=full.schedule.replace(tail_batch=None),
    filter=c.DynamicSampling(max_batches=20, on_exhausted="train"),
    judger=c.MathJudger(extract="last_number"),
    # At the demo's length the penalty would teach the model to stop before it has answered.
    overlong=None if is_demo else c.Overlong(buffer_tokens=response_tokens // 2),
    trainer=full.trainer.replace(
        lr=2e-5, lr_schedule="linear", updates=1, pack_tokens=2048, activation_checkpointing=False
    ),
    evaluator=c.Evaluator(every=None),
)

experiment = c.by_size(full=full, small=small)

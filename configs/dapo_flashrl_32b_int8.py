"""SkyRL's FlashRL recipe: rollouts from int8 weights, corrected by truncated importance sampling.

    SIZE=full sbatch --nodes=2 --gpus-per-node=8 --exclusive launch/slurm.sh \
        configs/dapo_flashrl_32b_int8.py [key=value ...]

The full size takes two nodes of eight GPUs, or WORLD_SIZE of them. vLLM also has
engine.quantization=fp8.
"""

import os
import runpy
from importlib.util import find_spec
from pathlib import Path

from xdapo import config as c

base = runpy.run_path(str(Path(__file__).with_name("dapo_math_async.py")))
# They bring LOSS_TYPE, LOSS_MODE, SP_SIZE and ENABLE_RETURN_ROUTED_EXPERTS.
loss, trainer = base["full"].loss, base["full"].trainer

engine = {"quantization": "int8", "memory_fraction": 0.6}

full = c.Experiment(
    name="dapo_flashrl_32b_int8",
    epochs=20,
    seed=123,
    model=c.Model(path="Qwen/Qwen2.5-32B"),
    data=c.Data(
        train="BytedTsinghua-SIA/DAPO-Math-17k",
        eval="BytedTsinghua-SIA/AIME-2024",
        max_prompt_tokens=2048,
    ),
    resources=c.Resources(nodes=os.environ.get("WORLD_SIZE") or 2, workers_per_node=8),
    engine=c.VLLM(tensor_parallel=2, **engine) if find_spec("vllm") else c.Embedded(**engine),
    sampler=c.Sampler(prompts=128, samples=16, max_tokens=20480),
    schedule=c.Synchronous(),
    filter=c.DynamicSampling(max_batches=30),
    overlong=c.Overlong(buffer_tokens=4096, penalty=1.0, filter=True),
    loss=loss.replace(tis_cap=8.0),
    trainer=trainer.replace(lr=1e-6, betas=(0.9, 0.999), weight_decay=0.1, updates=4),
    evaluator=c.Evaluator(every=5),
    checkpoint=c.Checkpoint(every=10, export_dtype="bfloat16"),
)

small = base["small"].replace(
    name=full.name,
    engine=base["small"].engine.replace(quantization="int8"),
    schedule=full.schedule,
    loss=full.loss,
)

experiment = c.by_size(full=full, small=small)

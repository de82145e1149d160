"""DAPO as its paper has it (arXiv 2503.14476): synchronous, with no dual clip and no correction.

    SIZE=full sbatch --nodes=16 --gpus-per-node=8 --exclusive launch/slurm.sh \
        configs/dapo_paper.py [key=value ...]

`xdapo check CONFIG` prints how any config differs from what the paper states.
"""

import runpy
from pathlib import Path

from xdapo import config as c

base = runpy.run_path(str(Path(__file__).with_name("dapo_math_async.py")))
# They bring LOSS_TYPE, LOSS_MODE, SP_SIZE and ENABLE_RETURN_ROUTED_EXPERTS.
loss, trainer = base["full"].loss, base["full"].trainer

full = c.Experiment(
    name="dapo_paper",
    steps=100_000,  # until it is stopped
    seed=123,
    model=c.Model(path="Qwen/Qwen2.5-32B"),
    data=c.Data(
        train="BytedTsinghua-SIA/DAPO-Math-17k",
        eval="BytedTsinghua-SIA/AIME-2024",
        max_prompt_tokens=2048,
    ),
    resources=base["full"].resources,
    engine=base["full"].engine,
    sampler=c.Sampler(prompts=512, samples=16, max_tokens=20480),
    schedule=c.Synchronous(),
    filter=c.DynamicSampling(),
    judger=c.StrictJudger(),
    overlong=c.Overlong(buffer_tokens=4096, penalty=1.0),
    loss=c.PolicyLoss(clip_low=0.2, clip_high=0.28, dual_clip=None, tis_cap=None).replace(
        type=loss.type, mode=loss.mode
    ),
    trainer=trainer.replace(lr=1e-6, warmup=20, updates=16),
    evaluator=c.Evaluator(every=5, samples=32, temperature=1.0, top_p=0.7),
    checkpoint=c.Checkpoint(every=10, export_every=50, export_dtype="bfloat16"),
)

# A 135M model does not write the `Answer:` line that the paper's judger needs.
small = base["small"].replace(name=full.name, schedule=full.schedule, loss=full.loss)

experiment = c.by_size(full=full, small=small)

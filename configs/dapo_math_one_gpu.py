"""dapo_math_async.py cut down to a 1.5B model on one 80 GB card, with or without vLLM.

    SIZE=full DATA_PATH=dapo-math-17k.parquet python -m xdapo.launch configs/dapo_math_one_gpu.py

The trainer keeps up to 22 GB on the card between steps, so the engine gets 60%.
"""

import runpy
from pathlib import Path

from xdapo import config as c

base = runpy.run_path(str(Path(__file__).with_name("dapo_math_async.py")))
recipe = base["full"]

full = recipe.replace(
    name="dapo_math_one_gpu",
    steps=200,
    model=c.Model(path="Qwen/Qwen2.5-1.5B-Instruct"),
    data=c.Data(max_prompt_tokens=1024),
    resources=c.Resources(),
    engine=recipe.engine.replace(max_requests=512, memory_fraction=0.6),
    sampler=c.Sampler(prompts=32, samples=16, max_tokens=3072),
    schedule=recipe.schedule.replace(tail_batch=None),
    overlong=c.Overlong(buffer_tokens=1024),
    trainer=recipe.trainer.replace(updates=4),
)

small = base["small"].replace(name=full.name)

experiment = c.by_size(full=full, small=small)

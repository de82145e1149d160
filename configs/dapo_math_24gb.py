"""dapo_math_async.py for a 24 GB card: LoRA on a frozen 1.5B model in bf16.

    SIZE=full DATA_PATH=dapo-math-17k.parquet python -m xdapo.launch configs/dapo_math_24gb.py

A full fine-tune takes at least 16 bytes a parameter, 25 GB here. To hold that in host memory, add
model.lora=none trainer.offload=true trainer.lr=1e-6. LoRA needs `pip install "xdapo[lora]"`.
"""

import runpy
from pathlib import Path

from xdapo import config as c

base = runpy.run_path(str(Path(__file__).with_name("dapo_math_async.py")))
recipe = base["full"]

full = recipe.replace(
    name="dapo_math_24gb",
    steps=200,
    model=c.Model(path="Qwen/Qwen2.5-1.5B-Instruct", lora=c.LoRA(rank=32, alpha=32)),
    data=c.Data(max_prompt_tokens=1024),
    resources=c.Resources(),
    engine=recipe.engine.replace(max_requests=128, memory_fraction=0.6),
    sampler=c.Sampler(prompts=16, samples=8, max_tokens=2048),
    schedule=recipe.schedule.replace(tail_batch=None),
    overlong=c.Overlong(buffer_tokens=512),
    trainer=recipe.trainer.replace(lr=1e-5, updates=2, pack_tokens=8192),
)

small = base["small"].replace(
    name=full.name,
    model=base["small"].model.replace(lora=c.LoRA()),
    trainer=base["small"].trainer.replace(lr=5e-4),
)

experiment = c.by_size(full=full, small=small)

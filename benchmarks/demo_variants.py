"""Runs the demo in fp32, with int8 rollouts, and with LoRA, taking turns, and tables the results.

python benchmarks/demo_variants.py FOLDER [--seeds 123 1 2] [--variants fp32 int8 ...]
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import fmean

from peak import peak_bytes

CONFIGS = Path(__file__).parent.parent / "configs"
VARIANTS = {
    "fp32": ["dapo_math_async.py"],
    "int8": ["dapo_math_async.py", "engine.quantization=int8"],
    "int8_no_tis": ["dapo_math_async.py", "engine.quantization=int8", "loss.tis_cap=none"],
    "lora": ["dapo_math_24gb.py"],
    "lora_bf16": ["dapo_math_24gb.py", "model.dtype=bfloat16"],
}


def run(variant, seed, folder):
    config, *overrides = VARIANTS[variant]
    command = [sys.executable, "-m", "xdapo.launch", CONFIGS / config, *overrides]
    process = subprocess.Popen([*command, f"seed={seed}", f"work_dir={folder}"])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{variant} failed with seed {seed}")
    first, *steps = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    gaps = [row["mismatch/fresh_abs_mean"] for row in steps]
    return {
        "variant": variant,
        "seed": seed,
        "accuracy": [round(row["eval/accuracy"], 3) for row in (first, steps[-1])],
        "mismatch": float(f"{fmean(gap for gap in gaps if gap is not None):.2g}"),
        "generated_per_s": round(
            steps[-1]["tokens/generated"] / sum(row["time/rollout_s"] for row in steps)
        ),
        "wall_s": round(steps[-1]["time/wall_s"]),
        "peak_gb": round(peak_bytes(usage) / 1e9, 2),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new one, for the runs")
    parser.add_argument("--seeds", type=int, nargs="+", default=[123, 1, 2])
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    args = parser.parse_args()
    args.folder.mkdir(parents=True)
    for seed in args.seeds:
        for variant in args.variants:
            print(json.dumps(run(variant, seed, args.folder / f"{variant}-{seed}")), flush=True)


if __name__ == "__main__":
    main()

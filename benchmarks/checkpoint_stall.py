"""How long a checkpoint holds training up on slow storage, in the background and without it.

    python benchmarks/checkpoint_stall.py [--mb-per-s 100] [key=value ...]

It runs SmolLM2-135M for two short steps, twice, and reads the first step's `time/save_s`. Without
the background, that is the time that the checkpoint takes to write. Storage is slowed in every
process of the run: a file's `fsync` takes as long as its bytes would at the given speed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

SLOW_STORAGE = """
import os, time

def fsync(descriptor, real=os.fsync):
    time.sleep(os.fstat(descriptor).st_size / {bytes_per_s})
    real(descriptor)

os.fsync = fsync
"""
CONFIG = """
from xdapo import config as c

experiment = c.Experiment(
    name="stall",
    steps=2,
    model=c.Model(path="HuggingFaceTB/SmolLM2-135M-Instruct"),
    data=c.Data(train=[{"question": f"Name {n} animals.", "answer": n} for n in range(2, 10)]),
    sampler=c.Sampler(prompts=2, samples=4, max_tokens=8),
    schedule=c.Synchronous(),
    judger=lambda response, answer: len(response) / 40,
    filter=None,
    overlong=None,
    evaluator=None,
    checkpoint=c.Checkpoint(every=1),
)
"""
LIMIT = 0.2


def first_save(folder, background, overrides):
    run = folder / f"run-{background}"
    command = [sys.executable, "-m", "xdapo.launch", "config.py", f"work_dir={run}"]
    command += [f"checkpoint.background={background}", *overrides]
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": path}, check=True)
    row = json.loads((run / "metrics.jsonl").read_text().splitlines()[0])
    return row["time/save_s"], sum(f.stat().st_size for f in run.glob("checkpoints/step-1/*"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mb-per-s", type=float, default=100)
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "config.py").write_text(CONFIG)
        slow = SLOW_STORAGE.format(bytes_per_s=args.mb_per_s * 1e6)
        (folder / "sitecustomize.py").write_text(slow)
        stall, size = first_save(folder, "true", args.overrides)
        write, _ = first_save(folder, "false", args.overrides)
    result = {"checkpoint_gb": size / 1e9, "write_s": write, "stall_s": stall}
    result["stall_over_write"] = stall / write
    print(json.dumps({key: round(value, 3) for key, value in result.items()}, indent=2))
    return int(stall > LIMIT * write)


if __name__ == "__main__":
    sys.exit(main())

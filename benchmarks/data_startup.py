"""Time and peak memory until DAPO-Math-17k, with its 100 repeats, is ready to train.

python benchmarks/data_startup.py [FILE] [--repeats 100] [--model NAME] [--release FOLDER]

FILE is a copy without the repeats: by default dapo_math_17k.parquet in XDAPO_TEST_DATA. For the
published file, pass --repeats 1. FOLDER is a checkout of a release, to measure beside this one.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

from peak import peak_bytes

LIMIT_S, LIMIT_GB = 30, 1.0


def write_repeats(source, target, repeats):
    """The hardest layout: row groups of a million rows, and an index of its own for every row."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pa.concat_tables([pq.read_table(source)] * repeats)
    indices = pa.array(str(uuid.UUID(int=hash((row,)) % 2**128)) for row in range(len(table)))
    extra_info = pa.StructArray.from_arrays([indices], ["index"])
    table = table.set_column(table.column_names.index("extra_info"), "extra_info", extra_info)
    pq.write_table(table, target)


def get_ready(path, model):
    from xdapo import config as c
    from xdapo.orchestrator.setup import prepare

    experiment = c.Experiment(
        name="startup", steps=1, model=c.Model(path=model), data=c.Data(train=path)
    )
    _, task = prepare(experiment)
    task.build_sampler().draw()
    result = {
        "rows": task.corpus.training[0].counts.rows,
        "train_problems": len(task.corpus.train),
        "data_digest": task.corpus.digest,
        "peak_gb": round(peak_bytes() / 1e9, 2),
    }
    print(json.dumps(result))


def measure(checkout, path, model):
    """Runs a checkout's own copy of this script, on its own code."""
    script = checkout / "benchmarks" / Path(__file__).name
    command = [sys.executable, script, path, f"--model={model}", "--read"]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    started = time.perf_counter()
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, env=environment).stdout
    return json.loads(output) | {"seconds": round(time.perf_counter() - started, 1)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?")
    parser.add_argument("--repeats", type=int, default=100)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--release", type=Path)
    parser.add_argument("--write", help=argparse.SUPPRESS)
    parser.add_argument("--read", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.write:
        return write_repeats(args.file, args.write, args.repeats)
    if args.read:
        return get_ready(args.file, args.model)
    if not args.file and "XDAPO_TEST_DATA" not in os.environ:
        parser.error("name the file, or set XDAPO_TEST_DATA")
    path = args.file or Path(os.environ["XDAPO_TEST_DATA"]) / "dapo_math_17k.parquet"

    # Each part has a process of its own, so that imports count and the writer's memory does not.
    this = [sys.executable, __file__, f"--repeats={args.repeats}", f"--model={args.model}"]
    with tempfile.TemporaryDirectory() as folder:
        if args.repeats > 1:
            subprocess.run([*this, path, f"--write={folder}/repeated.parquet"], check=True)
            path = f"{folder}/repeated.parquet"
        result = {"file_mb": round(os.path.getsize(path) / 1e6)}
        result |= measure(Path(__file__).resolve().parents[1], path, args.model)
        if args.release:
            result["release"] = release = measure(args.release.resolve(), path, args.model)
            result["ratios"] = {k: round(result[k] / release[k], 2) for k in ("seconds", "peak_gb")}
    print(json.dumps(result, indent=2))
    return 0 if result["seconds"] < LIMIT_S and result["peak_gb"] < LIMIT_GB else 1


if __name__ == "__main__":
    sys.exit(main())

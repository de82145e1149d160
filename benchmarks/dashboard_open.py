"""Opens a made-up run of 5,000 steps and a million saved samples in headless Chromium.

python benchmarks/dashboard_open.py FOLDER

FOLDER gets the run, about 2 GB, and may be given again. It needs the `test-reports` extra.
"""

import json
import random
import sys
import time
from pathlib import Path

from xdapo.monitor.dashboard.page import snapshot
from xdapo.monitor.dashboard.reader import RunReader

sys.path.append(str(Path(__file__).parent.parent / "tests/helpers"))
from browser import chromium, opened, serving

STEPS, UPDATES, SAMPLES, EVAL_EVERY, EVAL_PROBLEMS = 5000, 16, 200, 5, 30
FIGURES = [
    *(f"rollout/{name}" for name in ("reward", "accuracy", "mean_tokens", "cut_off", "no_answer")),
    *(f"train/{name}" for name in ("entropy", "tis_capped_fraction", "loss", "grad_norm", "lr")),
    *(f"time/{name}_s" for name in ("step", "rollout", "train", "load", "overlap")),
    *("mismatch/abs_mean", "mismatch/fresh_abs_mean", "staleness/mean", "staleness/max"),
    *("rollout/groups_judged", "rollout/groups_kept", "length/trained_mean", "train/packs"),
    *(
        f"update/{name}/{update}"
        for name in ("grad_norm", "clip_fraction", "max_log_ratio")
        for update in range(UPDATES)
    ),
]
EVAL_FIGURES = ["accuracy", "accuracy_low", "accuracy_high", "reward", "mean_tokens", "cut_off"]
FATES = ["trained", "filtered", "expired", "failed", "pending"]


def make_run(folder):
    rng = random.Random(0)

    def write_samples(kind, step, count):
        rows = (
            {
                "problem_id": str(number),
                "problem": f"Problem {number}. " * 20,
                "response": f"Working out {rng.random()}. " * 50,
                "answer": "7",
                "correct": rng.random() < 0.5,
                "reward": 1.0,
                "tokens": 400,
                "versions": [[step, 400]],
                "fate": "trained",
            }
            for number in range(count)
        )
        text = "".join(json.dumps(row) + "\n" for row in rows)
        (folder / f"samples/{kind}-{step:06d}.jsonl").write_text(text)

    (folder / "samples").mkdir(parents=True, exist_ok=True)
    rows = []
    for step in range(1, STEPS + 1):
        row = {"step": step, **{key: rng.random() for key in FIGURES}}
        row |= {f"tokens/{fate}": 1000 * step for fate in FATES}
        write_samples("step", step, SAMPLES)
        if step % EVAL_EVERY == 0:
            row |= {f"eval/{key}": rng.random() for key in EVAL_FIGURES}
            write_samples("eval", step, EVAL_PROBLEMS)
        rows.append(json.dumps(row) + "\n")
    (folder / "metrics.jsonl").write_text("".join(rows))


def seconds_to_open(browser, address):
    """Until the charts in view, the grid and the list of samples are all drawn."""
    started = time.perf_counter()
    with opened(browser, address, viewport={"width": 1400, "height": 900}) as page:
        page.wait_for_function(
            """() => document.querySelector('#grid td') && document.querySelector('#list td')
            && [...document.querySelectorAll('.plot')].every(p => !p.isInView || p.data)
            && document.querySelector('#evaluation .plot').data"""
        )
        return time.perf_counter() - started


def main():
    folder = Path(sys.argv[1]).resolve()
    if not (folder / "metrics.jsonl").exists():
        make_run(folder)
    started = time.perf_counter()
    size = (folder / "dashboard.html").write_bytes(snapshot(RunReader(folder)))
    print(f"dashboard.html: {size / 1e6:.1f} MB, made in {time.perf_counter() - started:.1f} s")
    with chromium() as browser:
        for _ in range(3):
            with serving(folder) as address:
                live = seconds_to_open(browser, address)
            saved = seconds_to_open(browser, (folder / "dashboard.html").as_uri())
            print(f"opens in {live:.1f} s from a new server, and in {saved:.1f} s from the file")


if __name__ == "__main__":
    main()

"""Times the dashboard in headless Chromium, on made-up runs.

python benchmarks/dashboard_open.py FOLDER [open|search]

`open` opens a run of 5,000 steps and a million saved samples, and `search` searches a step of 8,192
long responses. FOLDER gets the runs, about 2 GB, and may be given again. It needs the
`test-reports` extra.
"""

import json
import random
import sys
import time
from pathlib import Path

import psutil

sys.path.append(str(Path(__file__).parent.parent / "tests/helpers"))
from browser import chromium, opened, saved_page, server_process
from made_up_runs import MadeUpRun, sample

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
PROBLEMS, RESPONSES, MEAN_CHARACTERS = 512, 16, 14_000  # about 4,000 tokens of mathematics
SENTENCES = [
    "Let $x = \\frac{{{0}}}{{{1}}}$, so that $x^2 + {0}x = {1}$.\n\n",
    "Wait, that gives {0} ≤ {1}, which contradicts the assumption. ",
    "Therefore the sum of the first {0} terms is \\( \\sqrt{{{1}}} \\).\n",
    "Let me check this again by substituting {0} into the equation. ",
]
SEARCHES = ["wait", "the first 123 terms", "\\frac{999}{999}", "in no response", "ÉTÉ"]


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
            && document.querySelector('#evaluation .plot')?.data"""
        )
        return time.perf_counter() - started


def time_opening(browser, folder):
    if not (folder / "metrics.jsonl").exists():
        make_run(folder)
    started = time.perf_counter()
    file = saved_page(folder)
    size = (folder / "dashboard.html").stat().st_size
    print(f"dashboard.html: {size / 1e6:.1f} MB, made in {time.perf_counter() - started:.1f} s")
    for _ in range(3):
        with server_process(folder) as (_, address):
            live = seconds_to_open(browser, address)
        saved = seconds_to_open(browser, file)
        print(f"opens in {live:.1f} s from a new server, and in {saved:.1f} s from the file")


def make_large_step(folder):
    rng = random.Random(0)
    numbers = ((rng.randrange(1000), rng.randrange(1000)) for _ in range(100_000))
    sentences = [rng.choice(SENTENCES).format(*pair) for pair in numbers]
    mean_count = MEAN_CHARACTERS * len(sentences) / sum(map(len, sentences))

    def row(number):
        count = round(rng.gammavariate(3, mean_count / 3))
        response = "".join(rng.choices(sentences, k=count))
        return sample(number, rng.random() < 0.5, response=response)

    MadeUpRun(folder).train(1, [row(n) for n in range(PROBLEMS) for _ in range(RESPONSES)])


def print_search_times(browser, address):
    """A search is timed from the last key until the list of its results is drawn."""
    started = time.perf_counter()
    with opened(browser, address) as page:
        page.wait_for_selector("#list td")
        print(f"  the page and its list open in {time.perf_counter() - started:.2f} s")
        for text in SEARCHES:
            started = time.perf_counter()
            page.fill("#search", text)
            page.wait_for_function("text => view.search === text && !isLoading()", arg=text)
            seconds = time.perf_counter() - started
            print(f"  {text!r}: {page.inner_text('#count')}, in {seconds:.2f} s")


def time_searching(browser, folder):
    if not (folder / "metrics.jsonl").exists():
        make_large_step(folder)
    size = (folder / "samples/step-000001.jsonl").stat().st_size
    print(f"a step of {size / 1e6:.0f} MB, from a new server:")
    with server_process(folder) as (server, address):
        before = psutil.Process(server.pid).memory_info().rss
        print_search_times(browser, address)
        grown = psutil.Process(server.pid).memory_info().rss - before
        print(f"  the server grew by {grown / 1e6:.0f} MB")
    print("from dashboard.html:")
    print_search_times(browser, saved_page(folder))


def main():
    folder, parts = Path(sys.argv[1]).resolve(), {"open": time_opening, "search": time_searching}
    with chromium() as browser:
        for name in sys.argv[2:] or parts:
            parts[name](browser, folder / name)


if __name__ == "__main__":
    main()

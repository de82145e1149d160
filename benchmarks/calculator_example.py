"""Times examples/calculator.py for a seed, and scores the model on two sets of other wording.

    python benchmarks/calculator_example.py runs/calculator-0 [seed=0] [key=value ...]

The example's own evaluation set was in view while its settings were chosen. The second set chose
nothing: its wordings are model-written, and were fixed before any model was scored on them.
"""

import json
import runpy
import subprocess
import sys
import time
from pathlib import Path

import xdapo

EXAMPLE = Path(__file__).parents[1] / "examples" / "calculator.py"
WORDINGS = {
    "+": [
        "Increase {a} by {b}.",
        "A library owns {a} books and buys {b} new ones. What is the total?",
        "One field gave {a} melons and the other gave {b}. How many melons altogether?",
    ],
    "-": [
        "Reduce {a} by {b}.",
        "Sara saved {a} euros and spent {b}. How much money is left?",
        "A warehouse stores {a} crates and ships {b} away. How many crates remain?",
    ],
    "*": [
        "Calculate {a} multiplied by {b}.",
        "A machine makes {a} screws a day. How many does it make in {b} days?",
        "We packed {a} bags with {b} beads per bag. How many beads did we pack?",
    ],
}


def main():
    folder, *overrides = sys.argv[1:]
    started = time.perf_counter()
    launch = [sys.executable, "-m", "xdapo.launch", EXAMPLE, f"work_dir={folder}", *overrides]
    subprocess.run(launch, check=True)
    figures = {"seconds": round(time.perf_counter() - started)}
    rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    figures["first set"] = [row["eval/accuracy"] for row in rows if "eval/accuracy" in row]

    example = runpy.run_path(str(EXAMPLE))
    experiment = example["experiment"]
    data = experiment.data.replace(eval=example["make_rows"](WORDINGS, 96, seed=2))
    model = experiment.model.replace(path=Path(folder, "hf/final"))
    scores = [
        xdapo.evaluate(experiment.replace(data=data, model=m)) for m in (experiment.model, model)
    ]
    print(json.dumps(figures | {"second set": [score["eval/accuracy"] for score in scores]}))


if __name__ == "__main__":
    main()

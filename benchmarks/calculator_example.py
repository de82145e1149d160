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
WORDINGS = [
    "Evaluate {}.",
    "Do you know what {} comes to?",
    "The invoice total is {}. How much is that?",
    "hey whats {}",
    "Give me {} as a single number.",
    "While doing my taxes I got stuck on {}.",
    "Exercise: determine {}.",
    "If I take {}, what number do I get?",
]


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

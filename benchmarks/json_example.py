"""Times examples/json_extraction.py, and scores its export with plain transformers.

python benchmarks/json_example.py runs/json [key=value ...] [--export final] [--base]

The export is scored on the example's evaluation set, which chose the best step, and on a second
set, which chooses nothing. Its wordings are model-written, and were fixed before any model was
scored. The folder of a finished run is only scored.
"""

import argparse
import json
import os
import re
import runpy
import subprocess
import sys
import time
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

import xdapo

EXAMPLE = Path(__file__).parents[1] / "examples" / "json_extraction.py"
MAX_TOKENS = 256  # about ten times what an answer takes
SENTENCES = [
    "Tonight's speaker, {name}, flew in from their home in {city} and is {age} years young.",
    "Applicant: {name}. Residence: {city}. Years of age: {age}.",
    "When the storm hit {city}, local baker {name}, then {age}, kept the shop open.",
    "I interviewed {name} yesterday. They are {age} and rent a flat in {city}.",
    "Few people of {age} cycle across {city} daily, but {name} does.",
    "{name} grew up in {city}, never moved away, and has now reached {age}.",
    "Lost: a red scarf belonging to {name}, age {age}, of central {city}.",
    "Our oldest customer in {city} goes by {name} and admits to being {age}.",
    "hi im {name}, {age} y/o, living in {city}",
    "According to the census, {name} was {age} and had a house in {city}.",
    "It was {name} who scored the goal, a {city} native of just {age} years.",
    "Now {age}, the {city} architect {name} plans to write a book.",
]
NAMES = "Abdul Beatrice Carlos Dmitri Elena Felix Greta Hiroshi Ingrid Jamal Keiko Leon Maya"
CITIES = "Prague Accra Houston Bangkok Naples Warsaw Santiago Glasgow Istanbul Perth Montreal"


def second_set():
    """Returns eight rows of each wording, in the form of the example's."""
    names, cities, rows = NAMES.split(), CITIES.split(), []
    for n in range(8 * len(SENTENCES)):
        name, city = names[n % len(names)], cities[n % len(cities)]
        person = {"name": name, "age": 18 + 7 * n % 62, "city": city}
        text = SENTENCES[n % len(SENTENCES)].format(**person)
        rows.append({"question": text, "answer": json.dumps(person)})
    return rows


def is_right(text, answer):
    """Matches the text with the gold's three members, in any order, without a JSON parser."""
    space = r"[ \t\r\n]*"
    body = re.fullmatch(rf"{space}\{{(.*)\}}{space}", text, re.DOTALL)
    members = body[1].split(",") if body else []
    found = [re.fullmatch(rf'{space}"(\w+)"{space}:{space}("\w+"|\d+){space}', m) for m in members]
    gold = [(key, json.dumps(value)) for key, value in json.loads(answer).items()]
    return all(found) and sorted(match.groups() for match in found) == sorted(gold)


def score(path, data, sets):
    """Returns each set's figures by greedy `generate`, with none of xdapo's engine or judger."""
    model = AutoModelForCausalLM.from_pretrained(path, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(path, padding_side="left")
    system = [{"role": "system", "content": data.system}] if data.system else []
    figures = {}
    for name, rows in sets.items():
        texts = [data.template.replace("{problem}", row["question"]) for row in rows]
        prompts = tokenizer.apply_chat_template(
            [[*system, {"role": "user", "content": text}] for text in texts],
            add_generation_prompt=True,
            padding=True,
            return_tensors="pt",
        )
        outputs = model.generate(**prompts, max_new_tokens=MAX_TOKENS, do_sample=False)
        right = cut_off = 0
        for row, ids in zip(
            rows, outputs[:, prompts["input_ids"].shape[1] :].tolist(), strict=True
        ):
            if tokenizer.eos_token_id in ids:
                text = tokenizer.decode(ids[: ids.index(tokenizer.eos_token_id)])
                right += is_right(text, row["answer"])
            else:
                cut_off += 1
        count = len(rows)
        figures[name] = {"problems": count, "accuracy": right / count, "cut_off": cut_off / count}
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="the run folder")
    parser.add_argument("overrides", nargs="*", help="the example's, as key=value")
    parser.add_argument("--export", default="best", help="the folder in hf/ to score")
    parser.add_argument("--base", action="store_true", help="also score the starting model")
    arguments = parser.parse_args()

    is_new, start = not (arguments.folder / "config.json").exists(), time.monotonic()
    command = [sys.executable, "-m", "xdapo.launch", EXAMPLE, *arguments.overrides]
    subprocess.run(command, env=os.environ | {"WORK_DIR": str(arguments.folder)}, check=True)
    seconds = round(time.monotonic() - start) if is_new else None

    lines = (arguments.folder / "metrics.jsonl").read_text().splitlines()
    evaluations = [row for row in map(json.loads, lines) if "eval/accuracy" in row]
    experiment = xdapo.load_config(EXAMPLE, *arguments.overrides)
    sets = {"evaluation": runpy.run_path(str(EXAMPLE))["EVAL_ROWS"], "second": second_set()}
    models = {f"hf/{arguments.export}": arguments.folder / "hf" / arguments.export}
    if arguments.base:
        models["base"] = experiment.model.path
    report = {
        "seconds": seconds,
        "accuracy_by_step": {row["step"]: row["eval/accuracy"] for row in evaluations},
        "cut_off_by_step": {row["step"]: row["eval/cut_off"] for row in evaluations},
        **{name: score(path, experiment.data, sets) for name, path in models.items()},
    }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()

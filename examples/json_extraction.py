"""Teaches a model to extract a person's name, age and city as strict JSON.

    python -m xdapo.launch examples/json_extraction.py [key=value ...]

It takes a few minutes on a laptop's CPU, and MODEL_PATH picks another model. The evaluation shares
no sentence template, name or city with training. All of them are model-written. The gain is mostly
in the format: the untrained model usually finds the fields, but wraps them in prose.

To adapt it, change FIELDS and TEMPLATE, and set `train` and `eval` to your own rows or files. A
row's `answer` is the right object, as JSON text.
"""

import json
import random

from xdapo import Verdict
from xdapo import config as c

FIELDS = {"name": str, "age": int, "city": str}
TEMPLATE = (
    "Extract the person's name, age and city from the text. Reply with only a JSON object with "
    'the keys "name", "age" (a number) and "city".\n\nText: {problem}'
)

TRAIN = {
    "sentences": [
        "{name} is {age} years old and lives in {city}.",
        "My name is {name}. I am {age}, and I come from {city}.",
        "At {age}, {name} opened a bakery in {city}.",
        "In {city} we met {name}, a teacher who had just turned {age}.",
        "{name} ({age}) from {city} won the chess tournament.",
        "The {age}-year-old nurse {name} works in {city}.",
        "{city} is home to {name}, aged {age}.",
        "Our new colleague {name} is based in {city} and is {age}.",
        "Please welcome {name} of {city}, who turns {age} today!",
        "A {city} resident, {name}, {age}, found the missing dog.",
        "Aged {age} and living in {city}, {name} still runs every morning.",
        "The patient is {age}. The form gives the name {name} and an address in {city}.",
    ],
    "names": "Alice Bruno Chen Diana Emeka Farah George Hana Ivan Julia Kofi Laura Mateo Nina Omar",
    "cities": "Paris Lagos Tokyo Denver Madrid Cairo Oslo Lima Sydney Mumbai Berlin Toronto",
}
EVAL = {
    "sentences": [
        "{name}, who moved to {city} last spring, recently celebrated being {age}.",
        "Hello from {city}! This is {name} writing, now {age} years of age.",
        "Police in {city} thanked {name}, {age}, for returning a wallet.",
        "With {age} birthdays behind them, {name} has never left {city}.",
        "The prize went to {name}, a {city} painter of {age}.",
        "Everyone calls me {name}; home is {city} and my age is {age}.",
        "Although only {age}, {name} already manages a hotel in {city}.",
        "Have you heard of {name}? That {age}-year-old sings in a choir in {city}.",
    ],
    "names": "Priya Quentin Rosa Samuel Tariq Ursula Victor Wendy Yusuf Zoe",
    "cities": "Dublin Nairobi Seoul Boston Vienna Lisbon Havana Manila",
}


def make_rows(count: int, sentences: list[str], names: str, cities: str) -> list[dict]:
    """Returns the same rows at every launch, which a resume needs."""
    rng, rows = random.Random(0), []
    for index in range(count):
        name, city = rng.choice(names.split()), rng.choice(cities.split())
        person = {"name": name, "age": rng.randint(18, 79), "city": city}
        text = sentences[index % len(sentences)].format(**person)
        rows.append({"question": text, "answer": json.dumps(person)})
    return rows


def parse(response: str) -> dict | None:
    """Returns the object that is the whole response, if it has each of FIELDS once and no more."""
    try:
        # As a dict, {"age": 30, "age": 31} would hide one of its two guesses.
        pairs = json.loads(response, object_pairs_hook=tuple)
    except (ValueError, RecursionError):
        return None
    if not isinstance(pairs, tuple) or sorted(key for key, _ in pairs) != sorted(FIELDS):
        return None
    return dict(pairs)


def reward(response: str, answer: str) -> Verdict:
    """Returns equal credit for the format and for each right field, so that near misses teach."""
    found, gold = parse(response), json.loads(answer)
    parts = {"format": float(found is not None)}
    for key, kind in FIELDS.items():
        value = found[key] if found else None
        parts[key] = float(type(value) is kind and value == gold[key])  # 30.0 == 30 in Python
    return Verdict(sum(parts.values()) / len(parts), correct=all(parts.values()), parts=parts)


TRAIN_ROWS, EVAL_ROWS = make_rows(480, **TRAIN), make_rows(64, **EVAL)

experiment = c.Experiment(
    name="json_extraction",
    steps=8,
    model=c.Model(path="HuggingFaceTB/SmolLM2-135M-Instruct"),
    data=c.Data(train=TRAIN_ROWS, eval=EVAL_ROWS, template=TEMPLATE, max_prompt_tokens=384),
    judger=reward,
    # Soon most groups are all right, and a filter would search ever longer for others.
    filter=None,
    schedule=c.Synchronous(),
    sampler=c.Sampler(prompts=6, samples=8, max_tokens=48, temperature=0.8),
    trainer=c.Trainer(
        lr=2e-5, lr_schedule="linear", pack_tokens=2048, activation_checkpointing=False
    ),
    # An answer takes under 30 tokens. The rest is room, so that no score comes from a tight limit.
    evaluator=c.Evaluator(every=4, max_tokens=128),
)

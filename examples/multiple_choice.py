"""Teaches a model to answer a multiple-choice question with one letter.

    python -m xdapo.launch examples/multiple_choice.py [key=value ...]

MODEL_PATH picks another model. The questions are model-written, and the held-out ones use the same
words in other combinations.

To adapt it, make your own rows with `make_row`. To let a model reason first, raise
`sampler.max_tokens` and use `c.FunctionJudger(function=reward, after="</think>")`.
"""

import random
import re

from xdapo import Verdict
from xdapo import config as c

LETTERS = "ABCD"
KINDS = {
    "a fruit": ["apple", "banana", "cherry", "grape", "mango", "pear"],
    "an animal": ["camel", "horse", "otter", "rabbit", "tiger", "zebra"],
    "a tool": ["chisel", "drill", "hammer", "pliers", "shovel", "wrench"],
    "a vehicle": ["bicycle", "bus", "ferry", "scooter", "tram", "truck"],
    "an instrument": ["cello", "flute", "guitar", "harp", "piano", "trumpet"],
}


def make_row(question: str, right: str, wrong: list[str], rng: random.Random) -> dict:
    """Returns a row whose options are shuffled, so that no letter is a better guess."""
    options = rng.sample([right, *wrong], 1 + len(wrong))
    lines = [f"{LETTERS[index]}. {option}" for index, option in enumerate(options)]
    answer = LETTERS[options.index(right)]
    return {"question": "\n".join([question, *lines]), "answer": answer, "options": options}


def make_rows(count: int) -> list[dict]:
    """Returns the same rows at every launch, which a resume needs."""
    rng, rows = random.Random(0), []
    for _ in range(count):
        kinds = rng.sample(list(KINDS), len(LETTERS))
        right, *wrong = [rng.choice(KINDS[kind]) for kind in kinds]
        rows.append(make_row(f"Which of these is {kinds[0]}?", right, wrong, rng))
    return rows


def chosen_letter(response: str, options: list[str]) -> str:
    """Returns the letter that is the whole response, with or without its own option, or else "".

    A search within the response would reward one that lists every letter.
    """
    for letter, option in zip(LETTERS, options, strict=False):
        form = rf"(Answer:\s*)?\(?{letter}[.):]?(\s+{re.escape(option)}\.?)?"
        if re.fullmatch(form, response.strip()):
            return letter
    return ""


def reward(response: str, answer: str, options: list[str]) -> Verdict:
    """Returns 1 for the right letter, and a little for a wrong one, which has the right form."""
    letter = chosen_letter(response, options)
    parts = {"format": 0.1 * bool(letter), "choice": 0.9 * (letter == answer)}
    return Verdict(sum(parts.values()), correct=letter == answer, parts=parts, answer=letter)


experiment = c.Experiment(
    name="multiple_choice",
    steps=12,
    model=c.Model(path="HuggingFaceTB/SmolLM2-135M-Instruct"),
    data=c.Data(
        train=make_rows(600),
        holdout=64,
        template="{problem}\n\nReply with only the letter of the right option.",
        max_prompt_tokens=256,
    ),
    judger=reward,
    # By default only groups with both right and wrong answers count, and the format would not.
    filter=c.DynamicSampling(metric="reward", on_exhausted="train"),
    sampler=c.Sampler(prompts=8, samples=8, max_tokens=16),
    trainer=c.Trainer(lr=1e-5, pack_tokens=2048),
    evaluator=c.Evaluator(every=4),
)

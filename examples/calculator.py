"""Teaches a model to use a calculator, in an environment of its own.

    python -m xdapo.launch examples/calculator.py [key=value ...]

The model writes `calc(212 + 39)`, reads the result, and then answers. A small model picks that
syntax up from one worked example, where it would never write a call in JSON. The problems are
model-written, and the evaluation's are in wording that training never sees.

To adapt it, change `Calculator.step`. docs/environments.md describes the interface.
"""

import operator
import random
import re

from xdapo import Step
from xdapo import config as c

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
CALL = re.compile(r"calc\( *(\d{1,12}) *([-+*]) *(\d{1,12}) *\)")
WORKED_EXAMPLE = [
    {"role": "system", "content": "Write calc(...) to use the calculator, then give the answer."},
    {"role": "user", "content": "What is 212 plus 39?"},
    {"role": "assistant", "content": "calc(212 + 39)"},
    {"role": "user", "content": "Result: 251"},
    {"role": "assistant", "content": "The answer is 251."},
]
TRAINING = {
    "+": [
        "What is {a} plus {b}?",
        "Add {a} and {b}.",
        "A shop has {a} pens and gets {b} more. How many does it have now?",
        "Mia read {a} pages and then {b} pages. How many pages did she read in all?",
        "There are {a} ants in a nest, and {b} join them. How many are there now?",
    ],
    "-": [
        "What is {a} minus {b}?",
        "Take {a} and subtract {b}.",
        "A farm has {a} eggs and sells {b}. How many are left?",
        "Tom had {a} coins and lost {b} of them. How many does he still have?",
        "A rope is {a} cm long, and {b} cm are cut off. How long is it now?",
        "Of {a} birds, {b} fly away. How many stay?",
    ],
    "*": [
        "What is {a} times {b}?",
        "Multiply {a} by {b}.",
        "There are {a} boxes with {b} nails in each. How many nails are there?",
        "A ticket costs {a} dollars. What do {b} tickets cost?",
        "Each of {a} trees has {b} apples. How many apples is that?",
    ],
}
EVALUATION = {
    "+": [
        "Find the sum of {a} and {b}.",
        "A train carries {a} people, and another {b} get on. How many are on board?",
    ],
    "-": [
        "Work out the difference between {a} and {b}.",
        "A tank holds {a} litres, and {b} leak out. How many litres remain?",
    ],
    "*": [
        "Give the product of {a} and {b}.",
        "A hall has {a} rows of {b} seats each. How many seats does it have?",
    ],
}


def make_rows(wordings: dict[str, list[str]], count: int, seed: int = 0) -> list[dict]:
    """Returns the same rows at every launch, which a resume needs."""
    rng, rows = random.Random(seed), []
    for _ in range(count):
        sign, a, b = rng.choice(list(wordings)), rng.randint(1000, 9999), rng.randint(100, 999)
        question = rng.choice(wordings[sign]).format(a=a, b=b)
        rows.append({"question": question, "answer": OPERATORS[sign](a, b)})
    return rows


class Calculator:
    """One problem. A turn with a call gets its result, and any other turn is the answer."""

    def reset(self, question: str, answer: int) -> list[dict]:
        self.answer = str(answer)
        return [*WORKED_EXAMPLE, {"role": "user", "content": question}]

    def step(self, action: str) -> Step:
        if call := CALL.search(action):
            a, sign, b = call.groups()
            return Step(f"Result: {OPERATORS[sign](int(a), int(b))}", correct=False)
        # Only the last number counts, or listing many would pay.
        correct = re.findall(r"-?\d+", action.replace(",", ""))[-1:] == [self.answer]
        return Step(reward=float(correct), done=True, correct=correct)


experiment = c.Experiment(
    name="calculator",
    steps=7,
    model=c.Model(path="HuggingFaceTB/SmolLM2-135M-Instruct"),
    data=c.Data(
        train=make_rows(TRAINING, 600),
        eval=make_rows(EVALUATION, 96, seed=1),
        max_prompt_tokens=160,
    ),
    agent=c.Environment(factory=Calculator, max_turns=2),
    judger=None,
    schedule=c.Synchronous(),
    filter=c.DynamicSampling(max_batches=3, on_exhausted="train"),
    sampler=c.Sampler(prompts=8, samples=8, max_tokens=56, temperature=0.9),
    trainer=c.Trainer(
        lr=2e-5, lr_schedule="linear", pack_tokens=2048, activation_checkpointing=False
    ),
    # An episode takes about 40 tokens. The rest is room, so that no score comes from a tight limit.
    evaluator=c.Evaluator(every=None, max_tokens=128),
)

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
SPELLINGS = {"+": ["+", "plus"], "-": ["-", "minus"], "*": ["*", "times"]}
TRAINING = [
    "What is {}?",
    "Compute {}.",
    "I need to know {}. Can you help?",
    "Please tell me the value of {}.",
    "My homework asks for {}. What do I write?",
    "{} equals what?",
    "Solve this: {}",
    "For the budget, find {}.",
]
EVALUATION = [
    "How much is {}?",
    "Work out {} for me, please.",
    "Our teacher wrote {} on the board. Give the result.",
    "Quick question: {}?",
]


def make_rows(wordings: list[str], count: int, seed: int = 0) -> list[dict]:
    """Returns the same rows at every launch, which a resume needs."""
    rng, rows = random.Random(seed), []
    for _ in range(count):
        sign, a, b = rng.choice("+-*"), rng.randint(1000, 9999), rng.randint(100, 999)
        question = rng.choice(wordings).format(f"{a} {rng.choice(SPELLINGS[sign])} {b}")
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
    steps=6,
    model=c.Model(path="HuggingFaceTB/SmolLM2-135M-Instruct"),
    data=c.Data(
        train=make_rows(TRAINING, 600),
        eval=make_rows(EVALUATION, 96, seed=1),
        max_prompt_tokens=160,
    ),
    agent=c.Environment(factory=Calculator, max_turns=2),
    judger=None,
    # Soon most groups are all right, and a filter would search ever longer for others.
    filter=None,
    schedule=c.Synchronous(),
    sampler=c.Sampler(prompts=12, samples=8, max_tokens=56),
    trainer=c.Trainer(
        lr=2e-5, lr_schedule="linear", pack_tokens=2048, activation_checkpointing=False
    ),
    # An episode takes about 40 tokens. The rest is room, so that no score comes from a tight limit.
    evaluator=c.Evaluator(every=None, max_tokens=128),
)

"""Generates one-step word problems that a 135M model can learn to answer on a laptop."""

import random
from itertools import combinations, combinations_with_replacement

HELD_OUT = 96
# How many stories each training sum is told in. The rarer kinds of sum get more, to even them out.
_STORIES_PER_SUM = {"+": 2, "-": 6, "*": 6}

_NAMES = ("Ana", "Ben", "Dan", "Eva", "Kim", "Leo", "Max", "Mia", "Sam", "Tom")
_THINGS = ("apples", "books", "cards", "coins", "eggs", "pens", "shells", "stamps")
_STORIES = {
    "+": (
        "{name} has {a} {things} and gets {b} more. How many {things} does {name} have now?",
        "{name} has {a} {things} and buys {b} more. How many {things} does {name} have in total?",
    ),
    "-": (
        "{name} has {a} {things} and gives away {b}. How many {things} are left?",
        "{name} has {a} {things} and loses {b}. How many {things} are left?",
    ),
    "*": (
        "{name} has {a} boxes with {b} {things} in each. How many {things} are there in total?",
        "{name} has {a} bags of {b} {things} each. How many {things} are there in total?",
    ),
}

Sum = tuple[str, int, int, int]  # operator, left, right, result


def demo_rows(*, held_out: bool) -> list[dict[str, str]]:
    """Returns the training or the held-out rows. No sum is in both, in any wording or order."""
    sums: list[Sum] = [
        *(("+", a, b, a + b) for b, a in combinations_with_replacement(range(2, 21), 2)),
        *(("-", a, b, a - b) for b, a in combinations(range(2, 15), 2)),
        *(("*", a, b, a * b) for a, b in combinations_with_replacement(range(2, 11), 2)),
    ]
    rng = random.Random(0)  # the same problems whatever the run's seed
    rng.shuffle(sums)
    retold = [item for item in sums[HELD_OUT:] for _ in range(_STORIES_PER_SUM[item[0]])]
    chosen = sums[:HELD_OUT] if held_out else retold
    answers = {word_problem(item, rng): str(item[3]) for item in chosen}
    return [{"question": question, "answer": answer} for question, answer in answers.items()]


def word_problem(item: Sum, rng: random.Random) -> str:
    """Returns a sum as a word problem, with a random story, name and thing."""
    operator, a, b, _ = item
    story = rng.choice(_STORIES[operator])
    return story.format(name=rng.choice(_NAMES), things=rng.choice(_THINGS), a=a, b=b)

"""Chooses what an environment's `reset` or an agent's function gets of a row."""

from typing import Any

from xdapo.types import Problem
from xdapo.user_code.binding import Binder


def row_arguments(binder: Binder, problem: Problem, seed: int) -> dict[str, Any]:
    """Returns the row's columns that the function takes, or raises an InputError if it needs more.

    It also gets `seed`, and if it names them `prompt`, `question` and `answer`, unless the row has
    columns of those names.
    """
    derived: dict[str, Any] = {"answer": problem.answer} if problem.answer else {}
    if problem.question:
        derived |= {"prompt": problem.messages, "question": problem.question}
    values = {name: value for name, value in derived.items() if binder.asks_for(name)}
    values |= {**problem.parsed_columns, **problem.columns}
    stated = values.get("seed")
    if stated is None or stated == "":
        values["seed"] = seed
    elif isinstance(stated, str) and stated.isdecimal():  # a CSV has only text
        values["seed"] = int(stated)
    binder.check(values)
    return binder.select(values)

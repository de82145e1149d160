"""Dynamic sampling: which judged groups are worth training on, and why the others are not."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from xdapo.config import DynamicSampling
from xdapo.errors import InputError, RunError, describe
from xdapo.types import Finish, Group, Outcome, Rollout, Verdict

_ADVICE = {
    Outcome.ALL_RIGHT: "The model already solves these problems: use harder ones.",
    Outcome.ALL_WRONG: "The problems are too hard for this model: use easier ones, a stronger "
    "model or more sampler.samples.",
    Outcome.CUT_OFF: "Most responses hit the token limit before they answer: raise "
    "sampler.max_tokens, or use easier problems or a stronger model.",
    Outcome.NO_ANSWER: "The judger finds no answer in most responses: ask for one in "
    "data.template, or set judger.extract=last_number.",
    Outcome.SAME_SCORE: "The judger gives all the responses to a problem the same score.",
    Outcome.REFUSED: "The function in filter.keep refuses too many groups.",
    Outcome.FAILED: "The judger fails: the saved samples hold its errors.",
}


def classify(group: Group, config: DynamicSampling | None) -> Outcome:
    """Returns `Outcome.KEPT` if a judged group is worth training on, or else why it is not."""
    judged = group.verdicts()
    if len(judged) < 2:
        return Outcome.FAILED
    if config and config.keep:
        return _call_keep(config.keep, [verdict for _, verdict in judged])
    if config is None or len({_metric(r, v, config.metric) for r, v in judged}) > 1:
        return Outcome.KEPT
    correctness = {verdict.correct for _, verdict in judged}
    if correctness == {True}:
        return Outcome.ALL_RIGHT
    if correctness != {False}:
        return Outcome.SAME_SCORE
    # An all-wrong group goes by its commonest way of being wrong.
    ways = Counter(_way_of_being_wrong(rollout, verdict) for rollout, verdict in judged)
    return ways.most_common(1)[0][0]


def _way_of_being_wrong(rollout: Rollout, verdict: Verdict) -> Outcome:
    if rollout.finish is Finish.LENGTH:
        return Outcome.CUT_OFF
    return Outcome.NO_ANSWER if verdict.answer == "" else Outcome.ALL_WRONG


def _call_keep(keep: Callable[..., Any], verdicts: list[Verdict]) -> Outcome:
    try:
        answer = keep(verdicts)
    except Exception as error:
        raise RunError(f"filter.keep failed with {describe(error)}") from None
    if not isinstance(answer, bool | np.bool_):
        raise RunError(f"filter.keep must return True or False, not {answer!r:.80}")
    return Outcome.KEPT if answer else Outcome.REFUSED


def _metric(rollout: Rollout, verdict: Verdict, name: str) -> float | None:
    """Returns the value of `filter.metric` for one response."""
    known = {**verdict.parts, "reward": verdict.reward, "correct": verdict.correct}
    # A response that is cut off or has no answer may never reach the judger, and then has no parts.
    unjudged = rollout.finish is Finish.LENGTH or verdict.answer == ""
    if (value := known.get(name)) is None and not unjudged:
        given = ", ".join(key for key, item in known.items() if item is not None)
        raise InputError(
            f"filter.metric is {name!r}, but a verdict holds only: {given}. "
            "Set filter.metric to one of those, or filter=none"
        )
    return value


def diagnose(outcomes: Counter[Outcome], needed: int) -> str:
    """Returns a message that says why too few groups were kept, and what to change."""
    always = (Outcome.ALL_RIGHT, Outcome.ALL_WRONG, Outcome.CUT_OFF, Outcome.NO_ANSWER)
    shown = [outcome for outcome in _ADVICE if outcome in always or outcomes[outcome]]
    split = ", ".join(f"{outcomes[outcome]} {outcome}" for outcome in shown)
    return (
        f"too little learning signal: {outcomes[Outcome.KEPT]} of {outcomes.total()} groups in a "
        f"row had both better and worse responses, and a batch needs {needed}. The others: "
        f"{split}. {_ADVICE[max(shown, key=outcomes.__getitem__)]}"
    )

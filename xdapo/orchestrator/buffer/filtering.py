"""Dynamic sampling: which judged groups are worth training on, and why the others are not."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from xdapo.config import DynamicSampling
from xdapo.errors import InputError, RunError
from xdapo.types import FilterResult, FinishReason, Group, Rollout, Verdict
from xdapo.user_code.calls import call_on_loop
from xdapo.user_code.errors import UserCodeError, report

_KEEP_TIMEOUT_S = 45.0
_ADVICE = {
    FilterResult.ALL_RIGHT: "The model already solves these problems: use harder ones.",
    FilterResult.ALL_WRONG: "The problems are too hard for this model: use easier ones, a stronger "
    "model or more sampler.samples.",
    FilterResult.CUT_OFF: "Most responses hit the token limit before they answer: raise "
    "sampler.max_tokens, or use easier problems or a stronger model.",
    FilterResult.NO_ANSWER: "The judger finds no answer in most responses: ask for one in "
    "data.template, or set judger.extract=last_number.",
    FilterResult.SAME_SCORE: "The judger gives all the responses to a problem the same score.",
    FilterResult.REFUSED: "The function in filter.keep refuses too many groups.",
    FilterResult.FAILED: "The judger, environment or agent fails: the saved samples hold its "
    "errors.",
}


def classify(group: Group, config: DynamicSampling | None) -> FilterResult:
    """Returns `FilterResult.KEPT` if a judged group is worth training on, or else why it is not."""
    judged = group.verdicts()
    if len(judged) < min(2, len(group.rollouts)):
        return FilterResult.FAILED
    if config and config.keep:
        return _call_keep(config.keep, [verdict for _, verdict in judged])
    if config is None:
        return FilterResult.KEPT
    correctness, metric = {verdict.correct for _, verdict in judged}, config.metric
    if metric == "correct" and None in correctness:  # the judger gives only rewards
        metric = "reward"
    if len({_metric(rollout, verdict, metric) for rollout, verdict in judged}) > 1:
        return FilterResult.KEPT
    if correctness == {True}:
        return FilterResult.ALL_RIGHT
    is_all_cut_off = all(rollout.finish is FinishReason.LENGTH for rollout, _ in judged)
    if correctness != {False} and not is_all_cut_off:
        return FilterResult.SAME_SCORE
    # An all-wrong group goes by its commonest way of being wrong.
    ways = Counter(_way_of_being_wrong(rollout, verdict) for rollout, verdict in judged)
    return ways.most_common(1)[0][0]


def _way_of_being_wrong(rollout: Rollout, verdict: Verdict) -> FilterResult:
    if rollout.finish is FinishReason.LENGTH:
        return FilterResult.CUT_OFF
    return FilterResult.NO_ANSWER if verdict.answer == "" else FilterResult.ALL_WRONG


def _call_keep(keep: Callable[..., Any], verdicts: list[Verdict]) -> FilterResult:
    try:
        answer = call_on_loop(keep, verdicts, _KEEP_TIMEOUT_S)
    except UserCodeError as error:
        report("filter.keep", error)
        raise RunError(f"filter.keep failed with {error}") from None
    if not isinstance(answer, bool | np.bool_):
        raise RunError(f"filter.keep must return True or False, not {answer!r:.80}")
    return FilterResult.KEPT if answer else FilterResult.REFUSED


def _metric(rollout: Rollout, verdict: Verdict, name: str) -> float | None:
    """Returns the value of `filter.metric` for one response."""
    known = {**verdict.parts, "reward": verdict.reward, "correct": verdict.correct}
    # A response that is cut off or has no answer may never reach the judger, and then has no parts.
    unjudged = rollout.finish is FinishReason.LENGTH or verdict.answer == ""
    if (value := known.get(name)) is None and not unjudged:
        given = ", ".join(key for key, item in known.items() if item is not None)
        raise InputError(
            f"filter.metric is {name!r}, but a verdict holds only: {given}. "
            "Set filter.metric to one of those, or filter=none"
        )
    return value


def diagnose(outcomes: Counter[FilterResult], needed: int, groups: Iterable[Group]) -> str:
    """Returns a message that says why too few groups were kept, and what to change.

    `groups` are the latest that were judged. The judger's errors in them may be the real cause.
    """
    always = (
        FilterResult.ALL_RIGHT,
        FilterResult.ALL_WRONG,
        FilterResult.CUT_OFF,
        FilterResult.NO_ANSWER,
    )
    shown = [outcome for outcome in _ADVICE if outcome in always or outcomes[outcome]]
    split = ", ".join(f"{outcomes[outcome]} {outcome}" for outcome in shown)
    kept, advice = outcomes[FilterResult.KEPT], _ADVICE[max(shown, key=outcomes.__getitem__)]
    if errors := [rollout.error for group in groups for rollout in group.rollouts if rollout.error]:
        advice += f" The judger failed on {len(errors)} responses, first with {errors[0]}"
    return (
        f"too little learning signal: {kept} of {outcomes.total()} groups in a "
        f"row had both better and worse responses, and a batch needs {needed}. The others: "
        f"{split}. {advice}"
    )

"""What the scorer adds to a judger: the cut-off rule, the penalty and the error limit."""

import asyncio
import logging

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from judging import Texts, scored, scored_group
from tiny import make_group, make_problem, make_rollout, one_update

from xdapo import Verdict
from xdapo import config as c
from xdapo.errors import RunError
from xdapo.judge.judgers import build_judger
from xdapo.judge.scorer import Scorer, overlong_penalty
from xdapo.types import FinishReason


async def test_a_cut_off_response_is_wrong_unless_configured():
    assert not (await scored(c.MathJudger(), "\\boxed{7}", FinishReason.LENGTH)).verdict.correct
    assert (
        await scored(c.MathJudger(cut_off="judge"), "\\boxed{7}", FinishReason.LENGTH)
    ).verdict.correct


async def test_the_overlong_penalty_ramps_over_its_buffer_and_leaves_correct_alone():
    overlong = c.Overlong(buffer_tokens=4, penalty=2.0)
    assert [overlong_penalty(overlong, n, 10) for n in (1, 6, 7, 10)] == [0, 0, -0.5, -2]
    rollout = await scored(c.MathJudger(), "Answer: 7", overlong=overlong)
    assert rollout.verdict == Verdict(0.0, True, {"overlong": -1.0}, "7")


async def test_a_high_error_rate_stops_the_run_and_a_low_one_does_not():
    config = c.FunctionJudger(function=lambda response, answer: 1 / int(answer))
    scorer = Scorer(build_judger(config), config, Texts())
    for call in range(500):
        await scorer.score_response(make_problem(str(call % 20)), make_rollout([1]), 0)
    with pytest.raises(RunError, match="ZeroDivisionError"):
        for _ in range(21):
            await scorer.score_response(make_problem("0"), make_rollout([1]), 0)


def leaf(kind, scale, shift):
    """Returns a judger of that kind, and what it gives a text. It fails on a text with "!"."""

    def reward(text):
        return scale * (len(text) % 7) + shift + 0 / ("!" not in text)

    def each(texts, answer):
        return [float("nan") if "!" in text else reward(text) for text in texts]

    def trl(completions, **_):
        return [None if "!" in c[0]["content"] else reward(c[0]["content"]) for c in completions]

    config = {
        "function": c.FunctionJudger(function=lambda text, answer: reward(text)),
        "group": c.GroupJudger(function=each),
        "trl": c.TRLJudger(functions=[trl], cut_off="wrong"),
        "verl": c.VerlJudger(function=lambda solution_str: reward(solution_str), cut_off="wrong"),
    }[kind]
    return config, reward, -1.0


def weighted(children):
    judgers = {f"j{n}": config for n, ((config, _, _), _) in enumerate(children)}
    weights = {f"j{n}": weight for n, (_, weight) in enumerate(children)}
    return (
        c.WeightedJudger(judgers=judgers, weights=weights),
        lambda text: sum(weight * reward(text) for (_, reward, _), weight in children),
        sum(weight * default for (_, _, default), weight in children),
    )


def combined(inner):
    by_source = inner.map(lambda j: (c.SourceJudger(judgers={"*": j[0]}), *j[1:]))
    pairs = st.lists(st.tuples(inner, st.floats(0.01, 50)), min_size=1, max_size=3)
    return by_source | pairs.map(weighted)


numbers = st.floats(-1e4, 1e4)
leaves = st.builds(leaf, st.sampled_from(["function", "group", "trl", "verl"]), numbers, numbers)
texts = st.builds(
    str.__add__, st.text("ab", min_size=1, max_size=7), st.sampled_from(["", "", "...", "!"])
)


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(
    judger=st.recursive(leaves, combined, max_leaves=4),
    texts=st.lists(texts, min_size=1, max_size=8),
    overlong=st.sampled_from([None, c.Overlong(buffer_tokens=6, penalty=3)]),
)
def test_a_cut_off_gets_the_lower_of_its_default_and_the_lowest_judged_reward(
    judger, texts, overlong
):
    config, reward, default = judger

    def penalty(text):
        return -3 * max(len(text) - 4, 0) / 6 if overlong else 0

    rollouts = asyncio.run(scored_group(config, texts, overlong=overlong))
    judged = [reward(text) + penalty(text) for text in texts if text[-1] in "ab"]
    for text, rollout in zip(texts, rollouts, strict=True):
        if text.endswith("!"):
            assert rollout.verdict is None and rollout.error
            continue
        is_cut_off = text.endswith("...")
        wanted = (
            min([default + penalty(text), *judged]) if is_cut_off else reward(text) + penalty(text)
        )
        assert rollout.verdict.reward == pytest.approx(wanted, abs=1e-6)
    if len(judged) > 1:
        assert not any(
            sample.rollout.error for sample in one_update([make_group(rollouts)]).samples
        )


def minus_length(response, answer):
    return -10.0 * len(response)


async def test_a_missing_marker_never_outranks_a_judged_response_at_any_level():
    inner = c.FunctionJudger(function=minus_length, after="|")
    texts = ["a|bb", "a|bbbbbbbb", "a"]
    alone = await scored_group(inner, texts, overlong=c.Overlong(buffer_tokens=4))
    assert [rollout.verdict.reward for rollout in alone] == [-20, -81, -81]
    nested = await scored_group(c.WeightedJudger(judgers={"x": inner}, weights={"x": 2}), texts)
    assert [rollout.verdict.reward for rollout in nested] == [-40, -160, -160]


async def test_it_warns_once_if_groups_that_are_all_cut_off_outrank_the_others(caplog):
    config = c.FunctionJudger(function=minus_length)
    whole = [make_rollout([1]) for _ in range(2)]
    scorer = Scorer(build_judger(config), config, Texts(dict.fromkeys(whole, "abc")))
    for rollout in whole:
        await scorer.score_group(make_group([rollout]), 0)
        await scorer.score_group(make_group([make_rollout([1], finish=FinishReason.LENGTH)]), 0)
    [warning] = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert "get -1, but the judger gives as little as -30" in warning

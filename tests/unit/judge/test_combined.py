"""Judgers combined by weight or chosen by data_source, and their configs."""

import pytest
from judging import scored
from pydantic import ValidationError
from tiny import make_problem

from xdapo import Verdict
from xdapo import config as c
from xdapo.config.overrides import apply_overrides
from xdapo.errors import InputError
from xdapo.judge.judgers import build_judger
from xdapo.types import FinishReason


def is_short(response, answer):
    return len(response) < 20


async def style(response, answer):
    return Verdict(0.5, parts={"calm": 2.0})


WEIGHTED = c.WeightedJudger(
    judgers={"style": style, "math": c.MathJudger(timeout_s=9), "short": is_short},
    weights={"style": 0.5, "short": 0.25},
)
BY_SOURCE = c.SourceJudger(judgers={"sums": WEIGHTED, "paper": c.StrictJudger(), "3": is_short})


def experiment(judger, metric="correct"):
    return c.Experiment(name="e", steps=1, judger=judger, filter=c.DynamicSampling(metric=metric))


async def test_rewards_add_by_weight_and_the_first_judger_that_can_tell_decides():
    parts = {"style": 0.5, "style/calm": 2.0, "math": 1.0, "short": -1.0}
    rollout = await scored(WEIGHTED, "After much thought: \\boxed{7}")
    assert rollout.verdict == Verdict(1.0, True, parts, "7")
    assert (await scored(WEIGHTED, "Answer: 8")).verdict.correct is False


async def test_being_cut_off_or_giving_no_marker_scores_no_better_than_a_wrong_answer():
    worst = Verdict(-1.75, False, {"style": -1.0, "math": -1.0, "short": -1.0})
    assert (await scored(WEIGHTED, "Answer: 7", FinishReason.LENGTH)).verdict == worst
    unmarked = (await scored(WEIGHTED.replace(after="</think>"), "Answer: 7")).verdict
    assert (unmarked.reward, unmarked.answer) == (-1.75, "")
    assert (
        await scored(WEIGHTED.replace(cut_off="judge"), "#### 7", FinishReason.LENGTH)
    ).verdict.correct


async def test_an_inner_marker_holds_for_that_judger_alone():
    config = c.WeightedJudger(judgers={"math": c.MathJudger(after="</think>"), "short": is_short})
    assert (await scored(config, "Answer: 7")).verdict.parts == {"math": -1.0, "short": 1.0}


async def test_one_judgers_error_is_the_combinations():
    config = c.WeightedJudger(judgers={"short": is_short, "broken": lambda *_: 1 / 0})
    assert "ZeroDivisionError" in (await scored(config, "")).error


async def test_the_data_source_chooses_the_judger():
    rewards = [
        (await scored(BY_SOURCE, "#### 7", problem=make_problem("7", data_source=s))).verdict.reward
        for s in ("sums", "paper", 3)
    ]
    assert rewards == [1.5, -1.0, 1.0]


@pytest.mark.parametrize(
    ("columns", "cause"), [({"data_source": "code"}, "'code'"), ({}, "no data_source")]
)
def test_a_source_without_a_judger_is_refused_at_the_start(columns, cause):
    with pytest.raises(InputError, match=f"{cause}.*sums, paper, 3"):
        build_judger(BY_SOURCE).accepts(make_problem(**columns))
    with_rest = build_judger(c.SourceJudger(judgers={"sums": is_short, "*": c.MathJudger()}))
    assert with_rest.accepts(make_problem("7", **columns))
    assert not with_rest.accepts(make_problem("{", **columns))


def test_a_gold_must_suit_every_weighted_judger():
    assert not build_judger(WEIGHTED).accepts(make_problem("{"))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"judgers": {}}, "at least 1"),
        ({"judgers": {"a": c.MathJudger(cut_off="judge")}}, "cut_off.*outermost"),
        ({"judgers": {"a": c.MathJudger(cut_off="wrong")}, "cut_off": "judge"}, "outermost"),
        ({"judgers": {"a": c.MathJudger(max_error_rate=0.5)}}, "max_error_rate.*outermost"),
        ({"judgers": {"a": c.MathJudger(after="</t>")}, "after": "</t>"}, "never see"),
        ({"judgers": {"a": style}, "weights": {"b": 1}}, "'b', not one of: a"),
        ({"judgers": {"a": style}, "weights": {"a": 0}}, "every weight"),
        ({"judgers": {"reward": style}}, "cannot name"),
    ],
)
def test_a_setting_that_could_not_take_effect_is_refused(settings, cause):
    with pytest.raises(ValidationError, match=cause):
        c.WeightedJudger(**settings)


def test_the_filters_metric_must_be_a_part_that_the_judger_can_give():
    for metric in ("math", "style/calm", "reward"):
        assert experiment(WEIGHTED, metric).filter.metric == metric
    for judger, metric in ((WEIGHTED, "math/x"), (WEIGHTED, "calm"), (BY_SOURCE, "math")):
        with pytest.raises(ValidationError, match=r"filter\.metric"):
            experiment(judger, metric)


def test_a_dump_holds_every_setting_and_rebuilds_the_experiment():
    original = experiment(BY_SOURCE.replace(cut_off="judge"))
    dump = original.model_dump()
    inner = dump["judger"]["judgers"]["sums"]
    assert inner["weights"] == {"style": 0.5, "short": 0.25}
    assert inner["judgers"]["math"]["timeout_s"] == 9
    assert inner["judgers"]["short"]["function"] is is_short
    assert c.Experiment.model_validate(dump) == original


def test_overrides_work_with_a_combination():
    changes = [("judger.weights.math", "3"), ("judger.cut_off", "judge"), ("steps", "2")]
    judger = apply_overrides(experiment(WEIGHTED), changes).judger
    assert judger == WEIGHTED.replace(weights={**WEIGHTED.weights, "math": 3}, cut_off="judge")
    strict = apply_overrides(experiment(WEIGHTED), [("judger.judgers.math", "strict")]).judger
    assert strict.judgers["math"] == c.StrictJudger()
    assert apply_overrides(experiment(BY_SOURCE), [("judger", "strict")]).judger == c.StrictJudger()


def test_a_config_says_whether_the_prompt_must_ask_for_an_answer_format():
    free = [c.MathJudger(extract="last_number"), c.SourceJudger(judgers={"a": style})]
    assert all(j.needs_stated_answer for j in (c.MathJudger(), c.StrictJudger(), BY_SOURCE))
    assert not any(j.needs_stated_answer for j in free)


async def test_only_text_after_the_marker_counts():
    config = c.MathJudger(after="</think>")
    assert (await scored(config, "\\boxed{5}</think>Answer: 7")).verdict.correct
    for text in ("<think>maybe \\boxed{7}", "\\boxed{7}</think>no idea"):
        assert (await scored(config, text)).verdict == Verdict(-1.0, False, answer="")

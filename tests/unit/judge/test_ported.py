"""TRL's and verl's reward functions, run unchanged."""

import functools

import pytest
from judging import scored_group
from pydantic import ValidationError

from xdapo import Verdict
from xdapo import config as c
from xdapo.config.overrides import apply_overrides
from xdapo.data.problems import read_problems
from xdapo.errors import InputError

CHAT = [{"role": "user", "content": "2+2?"}]


def problem(row, **data):
    config = c.Data(train=[row], **data)
    return read_problems(config.sources("train")[0], config)[0]


async def trl_arguments(row, data=None, **settings):
    seen = {}

    def reward(**arguments):
        seen.update(arguments)
        return [0.0, 1.0]

    config = c.TRLJudger(functions=[reward], **settings)
    await scored_group(config, ["a", "b..."], problem(row, **data or {}))
    return seen


async def test_a_trl_function_gets_lists_of_the_row_as_it_was_read():
    seen = await trl_arguments({"prompt": CHAT, "ground_truth": 4, "task": None})
    assert seen.pop("trainer_state").global_step == 0
    assert callable(seen.pop("log_extra")) and callable(seen.pop("log_metric"))
    assert seen == {
        "prompts": [CHAT, CHAT],
        "completions": [[{"role": "assistant", "content": text}] for text in ("a", "b...")],
        "completion_ids": [[97], [98, 46, 46, 46]],
        "ground_truth": [4, 4],
        "task": [None, None],
    }


@pytest.mark.parametrize(
    ("column", "data", "conversational", "is_text"),
    [
        ("prompt", {}, None, True),
        ("prompt", {}, True, False),
        ("question", {}, None, False),
        ("question", {}, False, True),
        ("question", {"chat_template": None}, None, True),
    ],
)
async def test_completions_are_strings_where_trls_would_be(column, data, conversational, is_text):
    row = {column: "2+2?", "answer": "so\n#### 4"}
    seen = await trl_arguments(row, data, conversational=conversational)
    assert seen["prompts"][0] == ("2+2?" if is_text else CHAT)
    assert (seen["completions"][0] == "a") == is_text
    assert seen["answer"] == ["so\n#### 4"] * 2


async def test_trl_rewards_add_by_weight_and_none_leaves_a_function_out():
    def reward(completions, scale, log_metric, **_):
        log_metric("calls", 1)
        return [scale, None, None]

    async def other(completions, solution):
        return [solution[0] == "4", False, float("nan")]

    functions = [functools.partial(reward, scale=3), other, functools.partial(reward, scale=1)]
    config = c.TRLJudger(functions=functions, weights=[2, 0.5, -1])
    first, second, third = await scored_group(config, "abc", problem({"prompt": CHAT, "answer": 4}))
    assert first.verdict == Verdict(5.5, parts={"reward": 3, "other": 1, "reward_2": 1, "calls": 1})
    assert second.verdict == Verdict(0.0, parts={"other": 0, "calls": 1})
    assert third.verdict is None and "every reward function gave None" in third.error


async def test_a_missing_column_is_refused_at_the_start():
    with pytest.raises(InputError, match=r"reward function lambda .*'tests'"):
        await scored_group(c.TRLJudger(functions=lambda completions, tests: []), "a")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"functions": ["org/reward-model"]}, "hosts no"),
        ({"functions": [len], "weights": [1, 2]}, "2 weights"),
    ],
)
def test_what_a_trl_judger_cannot_run_is_refused(settings, cause):
    with pytest.raises(ValidationError, match=cause):
        c.TRLJudger(**settings)


@pytest.mark.parametrize(
    ("result", "verdict"),
    [
        (0, Verdict(0.0)),
        (False, Verdict(0.0)),
        (
            {"score": -1, "acc": False, "pred": 5, "note": "x"},
            Verdict(-1.0, False, {"acc": 0}, "5"),
        ),
        ({"score": 0.5, "acc": 0.5, "format": 1}, Verdict(0.5, None, {"acc": 0.5, "format": 1})),
    ],
)
async def test_a_verl_function_gives_a_number_or_a_dict(result, verdict):
    [rollout] = await scored_group(c.VerlJudger(function=lambda **_: result), ["cut..."])
    assert rollout.verdict == verdict


async def test_a_verl_function_gets_its_four_arguments():
    seen = []

    def compute_score(data_source, solution_str, ground_truth, extra_info="unset"):
        seen.append((data_source, solution_str, ground_truth, extra_info))
        return 1.0

    full = {"data_source": "code", "extra_info": {"index": 1}}
    rows = [{"answer": 4}, full | {"reward_model": {"ground_truth": {"inputs": [1]}}}]
    for row in rows:
        given = problem({"prompt": CHAT, **row}, require_answer=False)
        await scored_group(c.VerlJudger(function=compute_score), "a", given)
    assert seen == [(None, "a", "4", None), ("code", "a", {"inputs": [1]}, {"index": 1})]


async def test_a_combination_must_set_cut_off_itself():
    trl = c.TRLJudger(functions=lambda completions: [None, 2.0])
    inner = c.WeightedJudger(judgers={"math": c.StrictJudger(), "trl": trl})
    with pytest.raises(ValidationError, match=r"'trl' judges cut-off.*cut_off"):
        c.Experiment(name="x", steps=1, judger=c.SourceJudger(judgers={"*": inner}))
    judger = c.SourceJudger(judgers={"*": inner}, cut_off="judge")
    experiment = apply_overrides(c.Experiment(name="x", steps=1, judger=judger), [("steps", "2")])
    rollouts = await scored_group(experiment.judger, ["Answer: 7", "no..."])
    assert [(r.verdict.reward, r.verdict.correct) for r in rollouts] == [(1, True), (1, False)]


async def test_each_completion_has_its_own_copy_of_a_column():
    def reward(completions, tests):
        return (each.pop() and len(each) for each in tests)

    given = problem({"prompt": CHAT, "answer": 4, "tests": [1, 2, 3]})
    rollouts = await scored_group(c.TRLJudger(functions=[reward]), "abc", given)
    assert [rollout.verdict.reward for rollout in rollouts] == [2, 2, 2]


@pytest.mark.parametrize(
    "row",
    [
        {"ground_truth": ["a", "b"]},
        {"reward_model.ground_truth": ["a", "b"]},
        {"reward_spec": {"ground_truth": ["a", "b"]}},
        {"reward_model": '{"ground_truth": ["a", "b"]}'},
    ],
)
async def test_a_ground_truth_that_is_no_text_reaches_verls_function_whole(row):
    config = c.VerlJudger(function=lambda ground_truth: ground_truth == ["a", "b"])
    given = problem({"prompt": CHAT, **row}, require_answer=False)
    assert (await scored_group(config, "a", given))[0].verdict.reward == 1

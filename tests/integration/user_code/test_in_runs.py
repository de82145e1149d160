"""Whole runs with the user's own rewards, and with user code that misbehaves."""

import asyncio
import functools
import os
import signal
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path
from statistics import fmean

import pytest
import torch
from episodes import Writer, stage
from judging import scored_group
from launcher import LAUNCH, launch
from project import CONFIG, judge_with, lines, train
from tiny import EOS, make_problem, make_tokenizer

import xdapo
from xdapo import config as c
from xdapo.checkpoint.frames import read_frames

pytestmark = pytest.mark.usefixtures("project")


def tiny(*overrides, **changes):
    return xdapo.load_config("tiny.py", "steps=2", *overrides).replace(**changes)


def extend_config(text):
    Path("tiny.py").write_text(CONFIG + text)


def by_group(samples):
    groups = defaultdict(list)
    for sample in samples:
        groups[sample["group"]].append(sample)
    return groups.values()


def test_a_length_reward_works_with_the_default_filter_and_ranks_no_cut_off_first(capsys):
    judge_with("-3.0 - abs(10 - len(response))")
    assert train("steps=2", "evaluator.temperature=1") == 0
    printed = capsys.readouterr().err
    assert "accuracy" not in printed and "step 1/2  reward -" in printed
    trained = [sample for sample in lines("samples/step*") if sample["fate"] == "trained"]
    assert any(sample["finish"] == "length" for sample in trained)
    for group in by_group(trained):
        lowest = min(sample["reward"] for sample in group)
        assert all(s["reward"] == lowest for s in group if s["finish"] == "length")


def test_a_judger_sees_its_step_and_tokens_and_each_part_has_a_mean():
    def judge(response, answer, step, token_ids, finish):
        assert (token_ids[-1] == EOS) == (finish == "stop")
        return xdapo.Verdict(len(token_ids), parts={"step": step, "tokens": len(token_ids)})

    judger = c.FunctionJudger(function=judge, cut_off="judge")
    rows = xdapo.train(tiny("schedule=synchronous", "filter=none", judger=judger)).metrics
    for row in rows[1:]:
        samples = lines(f"samples/step-{row['step']:06d}.jsonl")
        assert row["rollout/parts/step"] == row["step"]
        assert row["rollout/parts/tokens"] == row["rollout/mean_tokens"]
        penalties = [sample["parts"].get("overlong", 0) for sample in samples]
        assert row["rollout/parts/overlong"] == pytest.approx(fmean(penalties))
    assert {sample["parts"]["step"] for sample in lines("samples/eval*")} == {0, 2}


def test_trls_own_rewards_give_what_they_give_when_called_directly():
    from trl.rewards import accuracy_reward, get_soft_overlong_punishment, think_format_reward

    functions = [accuracy_reward, think_format_reward, get_soft_overlong_punishment(24, 12)]
    config = c.TRLJudger(functions=functions, weights=[1, 0.2, 0.5])

    def check(texts, token_ids, solution, rewards):
        completions = [[{"role": "assistant", "content": text}] for text in texts]
        given = {"completion_ids": token_ids, "solution": [solution] * len(texts)}
        a, b, d = (function(completions=completions, **given) for function in functions)
        assert rewards == [x + 0.2 * y + 0.5 * z for x, y, z in zip(a, b, d, strict=True)]
        return a, b

    texts = [
        "<think>a</think>\\boxed{0.5}",
        "\\boxed{\\frac{2}{4}}",
        "<think></think>\\boxed{3}...",
    ]
    problem = make_problem(solution="\\frac{1}{2}")
    rollouts = asyncio.run(scored_group(config, texts, problem))
    ids, rewards = [r.ids.tolist() for r in rollouts], [r.verdict.reward for r in rollouts]
    assert check(texts, ids, "\\frac{1}{2}", rewards) == ([1, 1, 0], [1, 0, 1])

    xdapo.train(tiny("steps=1", "overlong=none", "evaluator=none", judger=config))
    judged = [sample for sample in lines("samples/step*") if sample["fate"] == "trained"]
    assert {sample["finish"] for sample in judged} == {"stop", "length"}
    for s in judged:
        check([s["response"]], [[0] * s["tokens"]], s["gold"], [s["reward"]])


def test_ported_functions_see_no_special_tokens_but_get_the_stop_tokens_id():
    seen = []

    def reward(completions, completion_ids, **_):
        seen.extend(zip(completions, completion_ids, strict=True))
        return [len(ids) for ids in completion_ids]

    xdapo.train(tiny("steps=1", "sampler.min_tokens=3", judger=c.TRLJudger(functions=[reward])))
    tokenizer = make_tokenizer()
    assert any(ids[-1] == EOS for _, ids in seen)
    for [message], ids in seen:
        assert message["content"] == tokenizer.decode(ids, skip_special_tokens=True)


def passing_on(function):
    @functools.wraps(function)
    def wrapper(*arguments, **keywords):
        return function(*arguments, **keywords)

    return wrapper


class Counting:
    def __init__(self, function):
        functools.update_wrapper(self, function)

    def __call__(self, *arguments, **keywords):
        return self.__wrapped__(*arguments, **keywords)


@pytest.mark.parametrize("decorate", [torch.no_grad(), passing_on, Counting])
def test_every_kind_of_user_function_may_be_decorated(decorate):
    @functools.cache
    def cached(n: int) -> int:
        return n

    def tool(n: int) -> int:
        return n

    class Reward(torch.nn.Module):
        @decorate if decorate is not Counting else passing_on
        def forward(self, response, answer):
            return len(response)

    seen = []
    experiment = tiny(
        "model.config_overrides.max_position_embeddings=1024",
        "data.max_prompt_tokens=600",
        "data.holdout=2",
        "sampler.prompts=2",
        "trainer.pack_tokens=1024",
        "steps=1",
        judger=c.WeightedJudger(judgers={"a": decorate(lambda r, a: r < "5"), "b": Reward()}),
        filter=decorate(lambda verdicts: True),
        agent=c.Tools(functions=[decorate(tool), cached]),
        loss=c.PolicyLoss(type=passing_on(lambda new, old, advantages: -advantages * new)),
        evaluator=c.Evaluator(metrics=decorate(lambda samples: 7)),
        callbacks=[decorate(lambda metrics: seen.append(metrics))],
    )
    xdapo.train(experiment)
    assert xdapo.train(experiment.replace(steps=2)).metrics[1:] == seen
    assert seen[1]["eval/custom/lambda"] == 7 and seen[1]["rollout/judger_errors"] == 0


@pytest.mark.parametrize("overrides", [[], ["filter=none"], ["filter.max_batches=1"]])
def test_a_failing_judger_is_named_with_its_line_to_the_last_message(capsys, overrides):
    judge_with('{}["level"]')
    assert train("steps=1", "evaluator=none", "sampler.prompts=2", *overrides) == 1
    printed = capsys.readouterr().err
    assert printed.count("warning: the judger failed with KeyError") == 1
    assert "KeyError: 'level' (tiny.py, line 5)" in printed.splitlines()[-1]
    assert (
        'File "tiny.py", line 5, in starts_low' in Path("runs/tiny/logs/user_code.log").read_text()
    )


def test_gradients_that_are_not_finite_are_named_in_the_last_message():
    loss = c.PolicyLoss(type=lambda new, old, advantages: new * torch.nan)
    with pytest.raises(xdapo.RunError, match="no update: its gradients were not finite"):
        xdapo.train(tiny("steps=1", loss=loss))


async def exits(metrics):
    sys.exit(0)


@pytest.mark.parametrize("change", [{"filter": lambda _: sys.exit(0)}, {"callbacks": [exits]}])
def test_an_exit_in_user_code_is_a_fault(change):
    with pytest.raises(xdapo.RunError, match="SystemExit"):
        xdapo.train(tiny(**change))


def test_a_judger_that_changes_its_directory_or_its_columns_changes_nothing(tmp_path):
    (tmp_path / "elsewhere").mkdir()

    def judge(response, answer, tests):
        os.chdir(tmp_path / "elsewhere")
        time.sleep(0.02)
        return xdapo.Verdict(len(response), parts={"left": tests.pop() and len(tests)})

    rows = [{"question": f"{n}?", "answer": n, "tests": [1, 2, 3]} for n in range(20)]
    result = xdapo.train(tiny(data=c.Data(train=rows, max_prompt_tokens=64), judger=judge))
    assert Path.cwd() == tmp_path and not any(Path("elsewhere").iterdir())
    assert [row["rollout/parts/left"] for row in result.metrics[1:]] == [2, 2]


def test_tools_run_in_processes():
    async def process(n: int) -> int:
        return os.getpid() + n

    async def ask(*texts):
        calls = (f'<tool_call>{{"name": "process", "arguments": {{"n": {t}}}}}' for t in texts)
        async with stage(c.Tools(functions=[process], processes=True)) as played:
            return played.texts(await played.play(Writer("".join(calls), "end")))[1]

    lines_ = asyncio.run(ask(0, '"x"')).splitlines()
    assert int(lines_[1]) != os.getpid() and lines_[4].startswith("Error: n: Input should be")


LOGGED = """
import json, os, signal, time

def note(event):
    with open("calls.jsonl", "a") as file:
        file.write(json.dumps(event) + "\\n")

def rank(responses, answer, token_ids, prompt):
    note([prompt, token_ids])
    return [-2.0 * sorted(responses).index(response) for response in responses]

def one(response, answer, token_ids, prompt):
    note([prompt, token_ids])
    return -2.0 * len(response)

def die_in_step_two(verdicts):
    note("group")
    if open("calls.jsonl").read().count('"group"') == 8:
        os.kill(os.getpid(), signal.SIGKILL)
    return True

experiment = experiment.replace(judger=JUDGER, filter=die_in_step_two, evaluator=None)
"""


@pytest.mark.parametrize(
    "judger",
    ["c.GroupJudger(function=rank)", "c.FunctionJudger(function=one, processes=True, workers=2)"],
)
def test_a_killed_run_loses_nothing_and_judges_nothing_twice(judger):
    extend_config(LOGGED.replace("JUDGER", judger))
    options = ["schedule.max_staleness=99", "sampler.min_tokens=6"]
    with launch([*LAUNCH, *options]) as launcher:
        launcher.wait_for("step 1/3")
        assert launcher.finish() == -signal.SIGKILL
        assert not launcher.survivors(within_s=10)
    before = lines("calls.jsonl", ".")
    journal = [r for p in sorted(Path("runs/tiny/journal").iterdir()) for r, _ in read_frames(p)]
    prompts = {r["number"]: r["problem"]["messages"] for r in journal if r["kind"] == "group"}
    recorded = {(r["group"], r["sibling"]): r["verdict"] for r in journal if r["kind"] == "rollout"}
    assert train(*options) == 0

    again = lines("calls.jsonl", ".")[len(before) :]
    settled = Counter(group for (group, _), verdict in recorded.items() if verdict)
    done = [prompts[group] for group, count in settled.items() if count == 6]
    assert len(done) >= 8 and not any(call[0] in done for call in again)
    repeated = [call for call in again if call != "group" and call in before]
    assert len(repeated) <= (2 if "processes" in judger else 16)  # those that the kill cut short
    trained = [sample for sample in lines("samples/step*") if sample["fate"] == "trained"]
    assert [len(group) for group in by_group(trained)] == [6] * 12
    for group in by_group(trained):
        lowest = min(sample["reward"] for sample in group)
        assert all(s["reward"] == lowest for s in group if s["finish"] == "length")


def test_a_huge_number_of_steps_costs_nothing(capsys):
    def stop(metrics):
        raise xdapo.StopTraining

    assert len(xdapo.train(tiny("steps=1e14", callbacks=[stop])).metrics) == 2
    assert "years left" in capsys.readouterr().err


def test_a_function_that_calls_math_verify_gets_the_main_thread_that_it_needs():
    def reward(completions, solution):
        from math_verify import parse, verify

        try:
            return [verify(parse(solution[0]), parse(c[0]["content"])) for c in completions]
        except ValueError:
            return [0.0] * len(completions)

    group = scored_group(c.TRLJudger(functions=[reward]), ["$7$", "$8$"], make_problem("7"))
    assert [rollout.verdict.reward for rollout in asyncio.run(group)] == [1, 0]

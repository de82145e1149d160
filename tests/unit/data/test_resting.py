from collections import Counter
from statistics import fmean

import pytest

from xdapo import config as c
from xdapo.data.adaptive.sampler import AdaptiveSampler
from xdapo.data.problems import row_key
from xdapo.data.resting import Resting, report_pass_rates
from xdapo.data.sampler import MixturePart, ProblemSampler
from xdapo.monitor.pass_rates import count_attempts
from xdapo.orchestrator.buffer.filtering import classify
from xdapo.orchestrator.metrics import response_metrics
from xdapo.types import FinishReason, Group, Problem, Rollout, Verdict

GROUP = 8


def problems(count, columns=lambda n: {}):
    return [Problem(str(n), [], "", columns(n)) for n in range(count)]


def judged(group, marks):
    """A mark is right or wrong, a bare reward, or None for a judger that failed."""
    for rollout, mark in zip(group.rollouts, marks, strict=True):
        rollout.finish = FinishReason.STOP
        if mark is not None:
            rollout.verdict = Verdict(float(mark), mark if isinstance(mark, bool) else None)
    group.filter_result = classify(group, c.DynamicSampling())
    return group


def run_epochs(source, count, epochs, marks):
    """Returns the groups, with a step at the end of each epoch. `marks` goes by problem number."""
    groups = []
    for epoch in range(1, epochs + 1):
        step = []
        while (group := source.draw()).number < epoch * count:
            step.append(judged(group, marks(int(group.problem.id))))
        source.drawn = epoch * count
        source.observe(step, epoch)
        groups += step
    return groups


def sampler(items, seed=0, epochs=None, **options):
    return ProblemSampler(items, c.Sampler(samples=GROUP), seed, epochs, rests=True, **options)


RIGHT, WRONG, MIXED = [True] * GROUP, [False] * GROUP, [True, False] * (GROUP // 2)


@pytest.mark.parametrize(
    ("history", "chances"),
    [
        ([RIGHT] * 5, [1 / 2, 1 / 4, 1 / 6, 1 / 8, 1 / 8]),
        ([WRONG] * 3, [1 / 2, 1 / 4, 1 / 4]),
        ([RIGHT, RIGHT, MIXED, RIGHT], [1 / 2, 1 / 4, 1, 1 / 2]),
        ([WRONG, WRONG, RIGHT], [1 / 2, 1 / 4, 1 / 2]),
        ([RIGHT, [None] * GROUP, RIGHT], [1 / 2, 1 / 2, 1 / 4]),
        ([[0.3] * GROUP, [0.3] * GROUP, [0.6] * GROUP], [1 / 2, 1 / 4, 1 / 2]),
    ],
)
def test_the_chance_follows_the_streak(history, chances):
    [problem] = problems(1)
    resting, seen = Resting([problem], GROUP), []
    for marks in history:
        resting.observe([judged(Group(0, problem, [Rollout(0, 1.0) for _ in marks]), marks)])
        seen.append(resting.chance(problem.id))
    assert seen == pytest.approx(chances)


def thirds(number):
    return (RIGHT, WRONG, MIXED)[number % 3]


def test_problems_are_drawn_as_often_as_their_chance_and_the_accuracy_is_not_biased():
    groups = run_epochs(sampler(problems(300)), 300, 30, thirds)
    assert [group.number for group in groups[:300]] == list(range(300))
    late = [group for group in groups if group.number >= 10 * 300]
    counts = Counter(int(group.problem.id) % 3 for group in late)
    assert [counts[kind] / 2000 for kind in range(3)] == pytest.approx([1 / 8, 1 / 4, 1], abs=0.02)
    assert fmean(v.correct for group in late for _, v in group.verdicts()) < 0.47
    assert response_metrics(late)["accuracy"] == pytest.approx(0.5, abs=0.02)


def test_the_draws_depend_on_the_seed_and_survive_a_restore():
    def numbers(source):
        return [source.draw().number for _ in range(50)]

    first, other, restored = (sampler(problems(30), seed) for seed in (0, 1, 0))
    for source in (first, other):
        run_epochs(source, 30, 3, thirds)
    restored.restore(first.state())
    restored.drawn = first.drawn
    assert numbers(first) == numbers(restored) != numbers(other)


def test_epochs_and_weights_count_turns():
    solved = problems(400, lambda n: {"pass_rate": 1, "pass_rate_attempts": 99} if n < 200 else {})
    source = sampler(solved, epochs=4, mixture=[MixturePart(200, 3.0), MixturePart(200, 1.0)])
    assert source.expected_draws() == 1200 / 8 + 400
    is_solved = Counter()
    while not source.is_used_up:
        is_solved[int(source.draw().problem.id) < 200] += 1
    assert is_solved[False] == 400 and is_solved[True] == pytest.approx(150, abs=30)


def test_temperature_control_sees_the_mean_reward_that_it_would_without_resting():
    mostly_solved = problems(
        400, lambda n: {"pass_rate": 1, "pass_rate_attempts": 99} if n % 5 else {}
    )
    control = c.TemperatureControl(window=10_000, low=0.3, high=0.8)
    experiment = c.Experiment(
        name="x", steps=1, filter=c.DynamicSampling(rest=True), temperature_control=control
    )
    source = AdaptiveSampler(mostly_solved, experiment, (), renderer=None)
    groups = run_epochs(source, 400, 1, lambda n: RIGHT if n % 5 else MIXED)
    assert fmean(v.reward for group in groups for _, v in group.verdicts()) < 0.8
    assert source.draw().rollouts[0].temperature < 1


@pytest.mark.parametrize(
    ("columns", "chance", "warns"),
    [
        ({"pass_rate": 1.0, "pass_rate_attempts": 16}, 1 / 4, False),
        ({"pass_rate": "0", "pass_rate_attempts": "16.0"}, 1 / 4, False),
        ({"pass_rate": 0}, 1 / 2, False),
        ({"pass_rate": 0.9, "pass_rate_attempts": 99}, 1, False),
        ({"pass_rate": None}, 1, False),
        ({"pass_rate": 100}, 1, True),
        ({"pass_rate": "hard"}, 1, True),
        ({"pass_rate": 1, "pass_rate_attempts": -3}, 1, True),
    ],
)
def test_a_streak_starts_from_a_stated_pass_rate(columns, chance, warns, caplog):
    items = problems(1, lambda n: columns)
    report_pass_rates(items)
    assert Resting(items, GROUP).chance("0") == chance
    assert ("must be from 0 to 1" in caplog.text) == warns


@pytest.mark.parametrize(
    ("marks", "is_episode", "expected"),
    [
        ([True, False, False], False, {"p": (1, 3)}),
        ([True, None, None], True, {"p": (1, 3)}),  # a game that marks only wins
        ([False, None, None], False, {}),  # only rewards, and a response that was cut off
        ([False, None, None], True, {}),
    ],
)
def test_a_pass_rate_counts_every_judged_response_or_none(marks, is_episode, expected):
    row = {"problem_id": "p", "fate": "trained", "reward": 0} | ({"turns": 2} if is_episode else {})
    rows = [row | {"correct": mark} for mark in marks]
    rows += [row | {"fate": "expired", "correct": True}, row | {"reward": None}, {"other": 1}]
    assert count_attempts(rows) == expected


def test_a_rated_row_keeps_its_id():
    rated = {"level": 3, "pass_rate": 0.5, "pass_rate_attempts": 8}
    assert row_key("q", "", rated) == row_key("q", "", {"level": 3}) != row_key("q", "", {})

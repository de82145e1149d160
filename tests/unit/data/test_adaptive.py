"""Temperature control, augmentation, the curriculum and the progress bonus."""

from collections import Counter
from dataclasses import replace

import pytest
from tiny import make_problem, make_tokenizer

from xdapo import Verdict
from xdapo import config as c
from xdapo.data.adaptive.sampler import AdaptiveSampler
from xdapo.data.adaptive.temperature import TemperatureController
from xdapo.data.prompts import Renderer
from xdapo.errors import InputError

TOKENIZER = make_tokenizer()


def sampler(count=100, columns=lambda n: {}, **fields):
    experiment = c.Experiment(name="x", **({"steps": 11} | fields))
    problems = [replace(make_problem(str(n), **columns(n)), id=str(n)) for n in range(count)]
    return AdaptiveSampler(problems, experiment, (), Renderer(experiment.data, TOKENIZER))


def step(source, number, draws, verdict=lambda n: Verdict(0.0)):
    groups = [source.draw() for _ in range(draws)]
    for group in groups:
        for rollout in group.rollouts:
            rollout.verdict = verdict(int(group.problem.id))
    source.observe(groups, number)
    return [int(group.problem.id) for group in groups]


def test_the_temperature_follows_the_last_hundred_rewards_within_its_bounds():
    controller = TemperatureController(c.TemperatureControl(), 1.0)
    for rewards, expected in [([1] * 10, 1), ([1], 0.95), ([0.5] * 99, 0.95), ([0] * 50, 1)]:
        controller.observe(rewards, [1] * len(rewards))
        assert controller.value == pytest.approx(expected)
    for reward, bound in [(1, 0.5), (0, 1.5)]:
        for _ in range(40):
            controller.observe([reward] * 100, [1] * 100)
        assert controller.value == bound


def test_each_rollout_keeps_the_temperature_of_its_draw():
    source = sampler(temperature_control=c.TemperatureControl())
    early = source.draw()
    step(source, 1, 2, lambda _: Verdict(1.0))
    assert [group.rollouts[0].temperature for group in (early.reset(), source.draw())] == [1, 0.95]


def test_three_draws_in_ten_are_rephrased_unless_that_makes_them_too_long():
    def problems(**fields):
        source = sampler(augmentation=c.Augmentation(), **fields)
        return [source.draw().problem for _ in range(1000)]

    changed = [p for p in problems() if p.messages[-1]["content"] != "?"]
    assert 260 < len(changed) < 340
    expected = {template.replace("{problem}", "?") for template in c.Augmentation().templates}
    assert {p.messages[-1]["content"] for p in changed} == expected
    assert all(p.messages[-1]["content"] in TOKENIZER.decode(p.prompt) for p in changed)
    assert max(len(p.prompt) for p in problems(data=c.Data(max_prompt_tokens=45))) in range(30, 46)


@pytest.mark.parametrize(
    ("column", "columns"),
    [
        (None, lambda n: {"difficulty": n / 10}),
        ("level", lambda n: {"level": f"Level-{n}"}),
        ("info.rank", lambda n: {"info": {"rank": n - 50}}),
    ],
)
def test_a_stated_curriculum_widens_from_the_easiest_to_all(column, columns):
    source = sampler(columns=columns, curriculum=c.Curriculum(column=column))
    for done in range(11):
        drawn = step(source, done + 1, 30 + 7 * done)
        assert sorted(drawn) == list(range(30 + 7 * done))


def test_one_epoch_of_a_curriculum_draws_each_problem_once_and_easy_ones_sooner():
    fields = {"steps": None, "epochs": 1, "sampler": c.Sampler(prompts=4)}
    source = sampler(columns=lambda n: {"difficulty": n}, curriculum=c.Curriculum(), **fields)
    drawn = [n for done in range(25) for n in step(source, done + 1, 4)]
    assert sorted(drawn) == list(range(100)) and max(drawn[:20]) < 50 < sum(drawn[-20:]) / 20


def test_an_observed_curriculum_turns_to_the_problems_that_are_passed():
    source, counts = sampler(curriculum=c.Curriculum(widen_steps=1000)), Counter()
    for done in range(10):
        counts = Counter(
            n % 2 for n in step(source, done + 1, 30, lambda n: Verdict(0, n % 2 == 1))
        )
        assert done or min(counts[0], counts[1]) > 5
    assert counts == {1: 30}


def test_a_difficulty_that_is_missing_is_refused():
    with pytest.raises(InputError, match=r"in the column difficulty, but .* has 'Level \?'"):
        sampler(columns=lambda n: {"difficulty": n or "Level ?"}, curriculum=c.Curriculum())


def test_the_bonus_is_a_share_of_the_last_improvement_and_does_not_feed_itself():
    source, bonuses = sampler(1, progress_bonus=0.2, loss=c.PolicyLoss(advantage="batch")), []
    for done, reward in enumerate([0.1, 0.6, 0.6, 0.2, 0.3, 0]):
        bonuses.append(progress_bonus := source.draw().reset().rollouts[-1].progress_bonus)
        verdict = Verdict(reward + progress_bonus, parts={"progress": progress_bonus})
        step(source, done + 1, 1, lambda _, verdict=verdict: verdict)
    assert bonuses == pytest.approx([0, 0, 0.1, 0, 0, 0.02])


def test_a_judgers_own_part_named_progress_is_not_taken_for_the_bonus():
    source = sampler(1, progress_bonus=0.2, loss=c.PolicyLoss(advantage="batch"))
    step(source, 1, 1)
    step(source, 2, 1, lambda _: Verdict(0.5, parts={"progress": 0.5}))
    assert source.draw().rollouts[0].progress_bonus == pytest.approx(0.1)


def test_over_many_epochs_a_newly_opened_problem_is_drawn_no_more_than_the_others():
    source = sampler(columns=lambda n: {"difficulty": n}, curriculum=c.Curriculum(), steps=200)
    late = [step(source, done + 1, 10) for done in range(200)][-40:]
    assert max(Counter(n for drawn in late for n in drawn).values()) <= 6


def test_a_pending_draw_keeps_its_problem_and_a_new_start_resets_the_temperature():
    def adaptive(**fields):
        return sampler(curriculum=c.Curriculum(), **{"temperature_control": {}} | fields)

    pending = (before := adaptive()).draw()
    step(before, 1, 9)
    for fields, temperature in [
        ({}, 1 / 0.95),
        ({"temperature_control": {"bounds": (0.5, 1.01)}}, 1.01),
        ({"sampler": c.Sampler(temperature=0.6)}, 0.6),
    ]:
        (after := adaptive(**fields)).restore(before.state())
        again = after.draw(pending.problem)
        assert (again.problem.id, again.rollouts[0].temperature) == (
            pending.problem.id,
            temperature,
        )

from collections import Counter

from tiny import make_problem

from xdapo import config as c
from xdapo.data.sampler import MixturePart, ProblemSampler

GSM8K = {"question": "Two and two?", "answer": "2 + 2 = <<2+2=4>>4\n#### 4"}


def draws(seed, count, start=0):
    sampler = ProblemSampler([make_problem(str(n)) for n in range(10)], c.Sampler(), seed, 3)
    sampler.drawn = start
    return [sampler.draw() for _ in range(count)]


def order(groups):
    return [group.problem.answer for group in groups]


def test_each_epoch_is_a_new_seeded_order_of_all_the_problems():
    epochs = [order(draws(0, 30))[start : start + 10] for start in (0, 10, 20)]
    assert all(Counter(epoch) == Counter("0123456789") for epoch in epochs)
    assert epochs[0] != epochs[1]
    assert order(draws(0, 30)) == order(draws(0, 30)) != order(draws(1, 30))
    for start in (4, 10):
        assert order(draws(0, 12, start)) == order(draws(0, 30))[start : start + 12]


def test_ids_draws_and_seeds_stay_what_saved_runs_hold(read):
    assert read([GSM8K])[0].id == "6af9e531c0c5efbf"
    assert "".join(order(draws(7, 20))) == "80713624599086713425"
    assert draws(7, 3)[2].rollouts[1].seed == 17029620844613294050


def test_no_two_rollouts_share_a_random_stream():
    seeds = [r.seed for seed in (0, 1) for group in draws(seed, 30) for r in group.rollouts]
    assert len(set(seeds)) == len(seeds) == 480


def weighted(seed=0, epochs=None):
    names = [
        f"{letter}{n}" for letter, size in (("a", 4), ("b", 30), ("c", 6)) for n in range(size)
    ]
    mixture = [MixturePart(4, 0.5), MixturePart(30, 0.3), MixturePart(6, 0.2)]
    return ProblemSampler([*map(make_problem, names)], c.Sampler(samples=2), seed, epochs, mixture)


def drawn(sampler, count):
    return [sampler.draw().problem.answer for _ in range(count)]


def test_weights_share_out_every_stretch_of_draws_and_each_source_goes_round_whole():
    draws = drawn(weighted(), 200)
    for start in range(190):
        assert Counter(name[0] for name in draws[start : start + 10]) == {"a": 5, "b": 3, "c": 2}
    own = [name for name in draws if name[0] == "b"]
    assert len(set(own[:30])) == len(set(own[30:])) == 30
    assert own[:30] != own[30:]
    assert draws != drawn(weighted(seed=1), 200)
    assert weighted(epochs=3).expected_draws() == 120


def test_a_weighted_draw_depends_only_on_its_number():
    draws, sampler = drawn(weighted(), 200), weighted()
    for start in (171, 40, 3, 99):
        sampler.drawn = start
        assert drawn(sampler, 20) == draws[start : start + 20]

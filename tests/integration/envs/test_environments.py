"""`c.Environment`: what an instance is asked, in which order, and what a failure costs."""

import asyncio
import logging
import random
import runpy
import threading
import time
from dataclasses import replace

import numpy as np
import pytest
from episodes import CALLS, Writer, sampled, stage, tokenizer_of
from tiny import make_problem

from xdapo import Step
from xdapo import config as c
from xdapo.checkpoint.fingerprint import as_json
from xdapo.errors import InputError, RunError
from xdapo.types import FinishReason, Rollout, Verdict

GUESSES = ["1", "9", "5"]


def game(events, **methods):
    class Game:
        def reset(self, seed, level=0):
            events.append(("reset", seed, level))
            self.turn = 0
            return "Guess."

        def step(self, action):
            events.append(("step", action))
            self.turn += 1
            won = action == "5"
            return Step(f"No {self.turn}.", 1.0 if won else -0.25, done=won, correct=won)

        def close(self):
            events.append(("close",))

    return type("Game", (Game,), methods)


async def test_an_episode_has_its_own_prompt_and_a_reward_for_each_step():
    events, engine = [], Writer(*GUESSES, every=1)
    async with stage(c.Environment(factory=game(events))) as played:
        rollout = await played.play(engine, problem=make_problem(level=3, other="x"))
    assert events == [("reset", 7, 3), *[("step", guess) for guess in GUESSES], ("close",)]
    assert engine.contexts[1] == "[user]Guess.<eos>[assistant]1<eos>[user]No 1.<eos>[assistant]"
    assert (rollout.step_rewards, rollout.outcome) == ((-0.25, -0.25, 1.0), Verdict(0.5, True))
    assert len(sampled(rollout)) == engine.generated == 6


@pytest.mark.parametrize(
    ("max_turns", "max_tokens", "seen", "finish"),
    [
        (2, 99, ["12", "34"], FinishReason.STOP),
        (1, 99, ["12"], FinishReason.STOP),
        (8, 1, ["1"], FinishReason.LENGTH),
        (8, 9, ["12"], FinishReason.LENGTH),  # the observation does not fit
    ],
)
async def test_step_sees_the_last_turn_however_that_comes(max_turns, max_tokens, seen, finish):
    events = []
    async with stage(
        c.Environment(factory=game(events), max_turns=max_turns), max_tokens
    ) as played:
        rollout = await played.play(Writer("12", "34"))
    assert [event[1] for event in events if event[0] == "step"] == seen
    assert (rollout.finish, rollout.outcome.reward) == (finish, -0.25 * len(seen))


SYSTEM, QUESTION = {"role": "system", "content": "S"}, {"role": "user", "content": "Q"}


@pytest.mark.parametrize(
    ("first", "prompt"),
    [
        (None, "[system]S<eos>[user]Q"),
        ("T", "[system]S<eos>[user]T"),
        ("a<eos>", "[system]S<eos>[user]a< eos>"),
        ([{"role": "user", "content": "M"}], "[system]S<eos>[user]M"),
        ([{"role": "system", "content": "Z"}, QUESTION], "[system]Z<eos>[user]Q"),
        (("T", {}), "[system]S<eos>[user]T"),
        (("T\n", {"suffix": "Board"}), "[system]S<eos>[user]T\nBoard"),
    ],
)
async def test_reset_gives_text_messages_or_nothing(first, prompt):
    engine, problem = Writer("5"), replace(make_problem(), messages=[SYSTEM, QUESTION])
    async with stage(
        c.Environment(factory=game([], reset=lambda s: vars(s).update(turn=0) or first))
    ) as played:
        await played.play(engine, problem=problem)
    assert engine.contexts == [f"{prompt}<eos>[assistant]"]


async def test_gymnasiums_interface_and_async_methods_work():
    class Gym:
        async def reset(self, *, seed=None, options=None):
            return f"Seed {seed}.", {}

        async def step(self, action):
            return "On.", 2, False, action == "b", {"is_success": action == "b"}

    engine = Writer("a", "b")
    async with stage(c.Environment(factory=lambda: Gym())) as played:
        rollout = await played.play(engine, problem=make_problem(seed="12"))
    assert "Seed 12." in engine.contexts[0]
    assert (rollout.outcome, rollout.finish) == (Verdict(4.0, True), FinishReason.STOP)


class Counter:
    """In TRL's style."""

    def reset(self, **row):
        self.total = 0
        return f" Reach {row['goal']}."

    def add(self, n: int) -> int:
        """Adds to the total.

        Args:
            n: What to add.
        """
        self.total += 6 // n
        return self.total

    def get_reward(self):
        return self.total


async def test_a_trl_class_has_its_methods_as_tools_and_gives_its_reward_at_the_end():
    engine = Writer(CALLS[0] + CALLS[0].replace("1", "0"), CALLS[1], "Done")
    async with stage(c.Environment(factory=Counter)) as played:
        rollout = await played.play(engine, problem=make_problem(goal=9))
    assert '"name": "add"' in engine.contexts[0] and "get_reward" not in engine.contexts[0]
    assert "[user]? Reach 9.<eos>" in engine.contexts[0]
    assert played.texts(rollout)[1].split("\n")[1::3] == [
        "6",
        "Error: ZeroDivisionError: integer division or modulo by zero",
    ]
    assert rollout.step_rewards == (0, 0, 9)


def fail(self, *arguments, **keywords):
    raise KeyError("broken")


@pytest.mark.parametrize(
    ("methods", "cause"),
    [
        ({"reset": fail}, "KeyError: 'broken' (" + __file__),
        ({"step": fail}, "KeyError"),
        ({"step": lambda self, action: time.sleep(4)}, "no result in 0.3 s (agent.timeout_s)"),
        ({"step": lambda self, action: "Higher."}, "step returns an xdapo.Step"),
        ({"step": lambda self, action: Step(reward=1)}, "an observation is text"),
        ({"step": lambda self, action: Step("", float("nan"))}, "a reward is a finite number"),
        ({"step": lambda self, action: exit(0)}, "SystemExit"),
        ({"reset": lambda self: 3}, "an observation is text"),
        ({"reset": lambda self: "long " * 9999}, "above data.max_prompt_tokens"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
async def test_a_failure_costs_its_episode_and_close_is_still_called(methods, cause):
    events = []
    async with stage(c.Environment(factory=game(events, **methods), timeout_s=0.3)) as played:
        rollout = await played.play(Writer("1"))
    assert cause in rollout.error and rollout.outcome is None
    assert events.count(("close",)) == 1


async def test_an_error_in_close_costs_nothing_and_too_many_failures_stop_the_run():
    async with stage(c.Environment(factory=game([], close=fail))) as played:
        assert (await played.play(Writer("5"))).outcome.reward == 1
    async with stage(c.Environment(factory=game([], reset=fail), max_error_rate=0.01)) as played:
        await asyncio.gather(played.play(None), played.play(None))
        with pytest.raises(RunError, match="the environment failed on 3 of the last 3 episodes"):
            await played.play(None)


@pytest.mark.parametrize("slow", ["__init__", "reset", "step", "engine"])
async def test_a_cancelled_episode_is_closed_wherever_it_is(slow):
    events, reached, engine = [], threading.Event(), Writer(*GUESSES)

    def wait(self, *arguments, **keywords):
        reached.set()
        time.sleep(0.2)
        events.append(("returned",))

    if slow == "engine":
        engine.is_running.clear()
        reached.set()
    async with stage(c.Environment(factory=game(events, **{slow: wait}))) as played:
        task = asyncio.create_task(played.play(engine))
        await asyncio.to_thread(reached.wait)
        while slow == "engine" and not events:
            await asyncio.sleep(0.01)
        task.cancel()
    assert events[-1] == ("close",) and events.count(("close",)) == 1


async def test_no_more_are_open_than_allowed_and_each_keeps_to_one_thread():
    live, most, threads = set(), [], []

    class Game:
        def reset(self, seed):
            live.add(self)
            most.append(len(live))
            self.thread = threading.get_ident()
            return "?"

        def step(self, action):
            return Step(done=True)

        def close(self):
            threads.append(self.thread == threading.get_ident())
            live.remove(self)

    async with stage(c.Environment(factory=Game, max_open=3)) as played:
        engine = Writer(*"x" * 20)
        await asyncio.gather(*(played.play(engine, Rollout(n, 1.0)) for n in range(20)))
    assert max(most) == 3 and threads == [True] * 20


async def test_siblings_get_the_same_game_from_the_global_random():
    def reset(self, seed):
        random.seed(seed)
        np.random.seed(seed)
        time.sleep(0.002)
        return "?"

    def step(self, action):
        return Step(f"{random.random()} {np.random.random()}")

    config = c.Environment(
        factory=game([], reset=reset, step=step), max_turns=3, global_random=True
    )
    async with stage(config) as played:
        rollouts = await asyncio.gather(*(played.play(Writer(*"abc")) for _ in range(40)))
    [texts] = {tuple(played.texts(rollout)) for rollout in rollouts}
    assert texts[1] != texts[3]


async def test_gems_games_need_no_setting_for_that(monkeypatch):
    monkeypatch.setattr(logging, "basicConfig", lambda **_: None)  # its import calls that
    import gem

    config = c.Environment(factory=lambda: gem.make("game:Minesweeper-v0-easy"), max_turns=2)
    async with stage(config, 9999, data=c.Data(max_prompt_tokens=4096)) as played:
        engines = [Writer(r"\boxed{reveal 2 2}", "?") for _ in range(8)]
        await asyncio.gather(*map(played.play, engines))
    assert len({engine.contexts[1] for engine in engines}) == 1


async def test_the_last_step_needs_no_observation():
    config = c.Environment(factory=game([], step=lambda self, action: Step(reward=2)), max_turns=1)
    async with stage(config) as played:
        assert (await played.play(Writer("a"))).outcome.reward == 2


async def test_a_prompt_that_the_template_refuses_costs_only_its_episode():
    tokenizer, stop = tokenizer_of("gemma3")
    config = c.Environment(factory=game([], reset=lambda self: [QUESTION, QUESTION]))
    async with stage(config, tokenizer=tokenizer, stop_ids=[stop]) as played:
        assert "the chat template fails" in (await played.play(None)).error


@pytest.mark.parametrize("factory", ["Game", "lambda: Game()", "Harder", "make"])
def test_a_resume_notices_a_change_to_the_class(factory, tmp_path):
    def described(penalty, comment=""):
        source = (
            f"PENALTY = {penalty}\nclass Game:\n    def step(self): return PENALTY{comment}\n"
            f"class Harder(Game):\n    def reset(self): ...\ndef make(): return Harder()\n"
            f"factory = {factory}\n"
        )
        path = tmp_path / f"{penalty}{len(comment)}.py"
        path.write_text(source)
        return as_json(runpy.run_path(str(path))["factory"])

    assert described(1) == described(1, "  # no change") != described(2)


async def test_a_kill_after_any_record_is_resumed_by_replay_with_no_token_made_twice():
    events = []
    async with stage(c.Environment(factory=game(events))) as played:
        whole = await played.play(Writer(*GUESSES))
        for count in range(1, len(played.records[whole]) + 1):
            resumed = played.from_journal(whole, count)
            was_over, engine = bool(resumed.outcome), Writer(*GUESSES[resumed.num_generated // 2 :])
            events.clear()
            await played.play(engine, resumed)
            assert (resumed.ids.tolist(), resumed.outcome) == (whole.ids.tolist(), whole.outcome)
            assert resumed.num_discarded == 0 and len(events) == (0 if was_over else 5)


@pytest.mark.parametrize("change", ["prompt", "observation", "reward", "error", "told"])
async def test_an_episode_that_cannot_be_replayed_starts_again_and_its_tokens_expire(change):
    events, instances = [], []

    def reset(self, seed):
        instances.append(self)
        return "Other." if change == "prompt" and len(instances) > 1 else "Guess."

    def step(self, action):
        differs = change if len(instances) == 2 and action == "1" else None
        if differs == "error":
            raise KeyError
        return Step(f"{differs == 'observation'}", differs == "reward", done=action == "5")

    config = c.Environment(factory=game(events, reset=reset, step=step), replay=change != "told")
    async with stage(config) as played:
        whole = await played.play(Writer(*GUESSES))
        resumed = played.from_journal(whole, -3)
        assert resumed.num_generated == 4
        await played.play(Writer("5"), resumed)
    assert (resumed.num_discarded, resumed.num_generated, played.texts(resumed)) == (4, 6, ["5"])
    assert len(events) == len(instances)  # each was closed


@pytest.mark.parametrize(
    ("factory", "cause"),
    [
        (dict, "cannot be called as factory()|has no method reset"),
        (type("Idle", (), {"reset": lambda self: ""}), "has no method step"),
        (lambda size: None, "missing a required argument: 'size'"),
        (game([], reset=lambda self, seed, word: ""), "missing a required argument: 'word'"),
        (game([], __call__=fail)(), "is an instance"),
    ],
)
async def test_a_class_that_cannot_work_is_refused_at_the_start(factory, cause):
    with pytest.raises(InputError, match=cause):
        async with stage(c.Environment(factory=factory)) as played:
            played.setup.check([make_problem()])

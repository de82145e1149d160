"""Whole runs of a tiny model in environments and agents, and runs that are killed at random."""

import os
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

import pytest
from episodes import save_tool_user
from launcher import LAUNCH, launch
from paths import HELPERS
from project import AGENT, CONFIG, FATES, GAME, lines, train, weights

from xdapo.checkpoint.checkpoints import open_checkpoint
from xdapo.cli import run_command

KILLS = int(os.environ.get("XDAPO_TEST_KILLS", "4"))
# So that a kill finds episodes open.
SLOW_GAME = GAME.replace("won = ", "__import__('time').sleep(0.15 * ('9' in action)); won = ")
pytestmark = pytest.mark.usefixtures("project")


def configure(text):
    Path("tiny.py").write_text(CONFIG + text)
    Path("data.jsonl").write_text('{"level": 1}\n{"level": 2}\n' * 20)


def checked_samples(model=None):
    """Checks the ledger against the samples, and the engine's log-probs against the trainer's."""
    rows = [row for row in lines("metrics.jsonl") if row["step"]]
    for row in rows:
        assert row["tokens/generated"] == sum(row[f"tokens/{f}"] for f in (*FATES, "pending"))
        assert (row["mismatch/fresh_abs_mean"] or 0) < 1e-4
    assert not weights("runs/tiny/hf/final").equal(weights(model or os.environ["MODEL_PATH"]))
    return [s for row in rows for s in lines(f"samples/step-{row['step']:06d}.jsonl")]


def own_turns(sample):
    return [turn for turn in sample["conversation"] if turn["role"] == "assistant"]


def test_a_game_trains_with_every_steps_reward_and_each_instance_is_closed():
    configure(GAME)
    assert train("steps=4", "schedule.max_staleness=0", "overlong=none") == 0
    samples, by_group = checked_samples(), defaultdict(set)
    for sample in (s for s in [*samples, *lines("samples/eval-*")] if s["reward"] is not None):
        assert sample["reward"] == sum(turn["reward"] for turn in own_turns(sample))
        assert len(own_turns(sample)) == sample["turns"] <= 3
    for sample in (s for s in samples if s["problem"]):
        by_group[sample["group"]].add(sample["problem"])
    assert {len(prompts) for prompts in by_group.values()} == {1}  # siblings share a seed
    assert len(set.union(*by_group.values())) > 4
    assert {sample["fate"] for sample in samples} >= {"trained", "expired"}
    events = Counter(Path("instances.log").read_text().split())
    assert events["open"] == events["close"] > 100
    assert all(0 < row["rollout/accuracy"] < 1 for row in lines("metrics.jsonl")[1:])


def test_a_judger_adds_to_the_steps_and_a_failing_episode_costs_only_itself():
    configure(
        GAME
        + """
class Flaky(Game):
    def step(self, action):
        return 1 / 0 if action[:1] in ("7", "8") else super().step(action)

def judge(responses, answer, prompt):
    assert prompt[-1]["content"].startswith("Game")
    return [10.0] * len(responses)

agent = c.Environment(factory=Flaky, max_turns=3, max_error_rate=0.5)
experiment = experiment.replace(agent=agent, judger=c.GroupJudger(function=judge), overlong=None)
"""
    )
    assert train("steps=5") == 0
    samples = checked_samples()
    failed = [sample for sample in samples if sample["fate"] == "failed"]
    assert failed and all("ZeroDivisionError" in s["error"] for s in failed if s["error"])
    for sample in (s for s in samples if s["fate"] == "trained" and s["finish"] == "stop"):
        steps = sum(turn["reward"] for turn in own_turns(sample))
        assert (sample["reward"], sample["parts"]) == (10 + steps, {"environment": steps})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("judger=c.MathJudger()", "judger=None"),
        ("agent=None", "with judger=None nothing gives a reward"),
        ("agent=c.Agent(function=lambda url, key, topic: 1)", "required argument: 'topic'"),
    ],
)
def test_a_config_that_cannot_work_is_refused(change, cause, capsys):
    configure(f"{GAME}\nexperiment = experiment.replace({change})")
    assert train() == 2
    assert cause in capsys.readouterr().err


def test_xdapo_judge_does_not_stand_in_for_a_missing_judger(capsys):
    configure(GAME)
    Path("cases.jsonl").write_text('{"gold": "1", "response": "Answer: 1"}')
    assert run_command(["judge", "cases.jsonl", "--config", "tiny.py"]) == 2
    assert "judger=None" in capsys.readouterr().err


def test_a_real_gem_game_trains():
    configure(
        r"""
import gem

def make():
    game = gem.make("game:GuessTheNumber-v0-easy", max_number=9, max_turns=3)
    step = game.step
    game.step = lambda action: step("\\boxed{" + action[:1] + "}")  # the model knows no box
    return game

experiment = experiment.replace(
    agent=c.Environment(factory=make, max_turns=3),
    judger=None,
    overlong=None,
    data=c.Data(max_prompt_tokens=640, holdout=2),
    sampler=c.Sampler(prompts=4, samples=6, max_tokens=320),
    trainer=c.Trainer(lr=3e-3, pack_tokens=2048),
    model=c.Model(config_overrides={"max_position_embeddings": 1024}),
)
"""
    )
    command = [sys.executable, "-m", "xdapo.launch", "tiny.py", "steps=2"]  # GEM sets up logging
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    trained = [sample for sample in checked_samples() if sample["fate"] == "trained"]
    assert all("Guess The Number" in sample["problem"] for sample in trained)
    assert any("the target number is" in sample["response"] for sample in trained)
    assert len({sample["reward"] for sample in trained}) > 2


def test_a_trl_class_trains_and_trls_reward_functions_read_its_instances(monkeypatch):
    monkeypatch.setenv(
        "MODEL_PATH", str(save_tool_user(Path("model"), max_position_embeddings=999))
    )
    configure(
        """
class Counter:
    def reset(self, **row):
        self.total = 0
        return f"Level {row['level']}"

    def add(self, n: int) -> int:
        self.total += n
        return self.total

    def get_reward(self):
        return self.total

def half(environments, **_):
    return [environment.total / 2 for environment in environments]

experiment = experiment.replace(
    agent=c.Environment(factory=Counter, max_turns=3),
    judger=c.TRLJudger(functions=[half]),
    overlong=None,
    data=c.Data(max_prompt_tokens=512, holdout=2),
    sampler=c.Sampler(prompts=4, samples=6, max_tokens=200),
    trainer=c.Trainer(lr=3e-3, pack_tokens=1024),
)
"""
    )
    assert train("steps=2") == 0
    trained = [sample for sample in checked_samples() if sample["fate"] == "trained"]
    for sample in (s for s in trained if s["finish"] == "stop"):
        total = sum(sample["response"].count(f'"n": {n}') * n for n in (1, 2))
        assert sample["reward"] == 1.5 * total
    assert any("<tool_response>" in sample["response"] for sample in trained)


@pytest.mark.parametrize("schedule", ["colocated", "synchronous"])
def test_the_official_client_trains_and_every_token_that_it_got_is_trained_once(schedule):
    configure(AGENT)
    assert train(f"schedule={schedule}") == 0
    samples = checked_samples()
    trained = [sample for sample in samples if sample["fate"] == "trained"]
    assert lines("metrics.jsonl")[-1]["tokens/trained"] == sum(s["parts"]["used"] for s in trained)
    assert all(max(turn.get("sequence", 0) for turn in s["conversation"]) == 2 for s in trained)
    assert all(sample["turns"] == 4 for sample in trained)
    assert not any(sample["error"] for sample in samples)


def test_an_agent_goes_on_while_a_separate_trainer_steps_on_ray():
    configure(AGENT)
    with launch(
        [*LAUNCH, "resources.workers_per_node=2", "schedule=disaggregated", "overlong=none"]
    ) as run:
        assert run.finish() == 0, run.output
    samples = checked_samples()
    assert not any(sample["error"] for sample in samples)
    used = sum(sample["parts"]["used"] for sample in samples if sample["fate"] == "trained")
    assert lines("metrics.jsonl")[-1]["tokens/trained"] == used


@pytest.mark.parametrize(
    "text",
    [SLOW_GAME, SLOW_GAME.replace("seed % 1000", "random.random():.3f"), AGENT],
    ids=["environment", "unrepeatable environment", "agent"],
)
def test_random_kills_leave_each_draw_in_one_place_and_the_ledger_balanced(text):
    configure(text)
    steps = 2 * KILLS + 2
    options = [f"steps={steps}", "checkpoint.every=2", "evaluator=none", "trainer.lr=2e-4"]
    command = [sys.executable, HELPERS / "killer.py", str(KILLS), "3", *options]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr[-4000:]
    assert sum(event[0] == "killed" for event in lines("events.jsonl", ".")) == KILLS

    samples, last = checked_samples(), lines("metrics.jsonl")[-1]
    assert not any(sample["error"] for sample in samples)
    by_fate = Counter()
    for sample in samples:
        observed = 21 * (sample["turns"] - 1) if text != AGENT else 0  # tokens of "No."
        by_fate[sample["fate"]] += sample["tokens"] - observed
        by_fate["expired"] += sample.get("expired_tokens", 0)
    assert [by_fate[fate] for fate in FATES] == [last[f"tokens/{fate}"] for fate in FATES]
    if text != AGENT:
        assert any("expired_tokens" in sample for sample in samples) == (text != SLOW_GAME)

    draws = Counter(s["group"] for s in lines("samples/step-*") if s["fate"] != "expired")
    settled = {sample["group"] for sample in samples if sample["fate"] != "expired"}
    assert set(draws.values()) == {6}  # each one's siblings, once
    buffer = open_checkpoint(Path(f"runs/tiny/checkpoints/step-{steps}")).header["buffer"]
    pending = [*buffer["open"], *buffer["ready"], *(number for _, number in buffer["reset"])]
    assert sorted([*settled, *pending]) == list(range(buffer["drawn"]))

"""The estimators, evaluation within a run, and `xdapo eval`."""

import itertools
import json
from collections import Counter
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
from project import CONFIG, lines, train, weights
from tiny import make_group, make_rollout

from xdapo.cli import run_command
from xdapo.monitor.metrics import eval_scores
from xdapo.orchestrator.eval_stats import confidence_interval, majority_at_k, pass_at
from xdapo.orchestrator.evaluator import score
from xdapo.types import Verdict

SETS = """evaluator=c.Evaluator(
    every=2,
    metrics=lambda samples: {"digits": sum(s["response"][:1].isdigit() for s in samples)},
    sets={
        "greedy": c.EvalSet(data="other.jsonl"),
        "sampled": c.EvalSet(data="other.jsonl", samples=4, temperature=1, max_tokens=9),
    },
)"""


@pytest.fixture
def with_sets(project):
    rows = [{"question": f"What is {n} * 2?", "answer": 2 * n} for n in range(6)]
    Path("other.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("tiny.py").write_text(CONFIG.replace("evaluator=c.Evaluator(every=2)", SETS))


def test_pass_at_k_is_the_share_of_all_subsets_that_hold_a_right_response():
    for count in range(1, 9):
        for right, k in itertools.product(range(count + 1), range(1, count + 1)):
            marks = [True] * right + [False] * (count - right)
            assert pass_at(k, marks) == pytest.approx(
                fmean(map(any, itertools.combinations(marks, k)))
            )


def test_pass_at_k_is_unbiased():
    chance, count, k = 0.3, 6, 3
    expected = sum(
        chance ** sum(marks) * (1 - chance) ** (count - sum(marks)) * pass_at(k, marks)
        for marks in itertools.product([False, True], repeat=count)
    )
    assert expected == pytest.approx(1 - (1 - chance) ** k)


def test_a_majority_vote_is_the_mean_over_every_way_to_break_its_ties():
    for answers in itertools.product("abc", repeat=5):
        counts = Counter(answers)
        winners = [max(order, key=counts.__getitem__) for order in itertools.permutations("abc")]
        votes = [(answer, answer == "a") for answer in answers]
        assert majority_at_k(votes) == pytest.approx(winners.count("a") / len(winners))
    assert majority_at_k([]) == 0


@pytest.mark.parametrize("right", [0, 1, 9, 30])
def test_the_interval_of_one_response_each_is_the_rates_that_a_score_test_accepts(right):
    rates = np.linspace(0, 1, 200_001)
    accepted = rates[abs(right / 30 - rates) <= 1.959964 * np.sqrt(rates * (1 - rates) / 30)]
    ends = confidence_interval([1.0] * right + [0.0] * (30 - right))
    assert ends == pytest.approx((accepted[0], accepted[-1]), abs=1e-4)


def coverage(rates, k):
    """Over many sets of 30 problems, whose chances of a right response are drawn from `rates`."""
    rng, truth = np.random.default_rng(0), np.mean(rates)
    draws = rng.binomial(k, rng.choice(rates, size=(2000, 30))) / k
    return fmean(low <= truth <= high for low, high in map(confidence_interval, draws.tolist()))


def beta(*shape):
    return np.random.default_rng(1).beta(*shape, size=100_000)


@pytest.mark.parametrize(("shape", "k"), [((0.3, 1.2), 32), ((2, 2), 8), ((0.5, 0.5), 1)])
def test_the_interval_covers_the_true_mean_of_30_problems_about_19_times_in_20(shape, k):
    assert 0.935 < coverage(beta(*shape), k) < 0.975


@pytest.mark.parametrize(
    "rates",
    [beta(0.1, 2), beta(0.05, 1.5), beta(2, 0.1), [0.9] + [0.002] * 19, [1] + [0.25] * 13],
    ids=["weak", "weaker", "strong", "lucky guesses", "multiple choice"],
)
def test_the_interval_holds_where_a_few_problems_decide_the_mean(rates):
    assert 0.935 < coverage(rates, 32) < 0.995


def test_one_lucky_response_barely_moves_the_interval():
    assert confidence_interval([1 / 32] + [0] * 29) == pytest.approx(
        confidence_interval([0] * 30), abs=0.002
    )


def test_each_problem_counts_once_and_equal_numbers_vote_together():
    def group(*answers):
        rollouts = [make_rollout([1, 0]) for _ in answers]
        for rollout, answer in zip(rollouts, answers, strict=True):
            if answer is None:
                rollout.error = "failed"
            else:
                rollout.verdict = Verdict(0, answer in ("7", "7.0"), answer=answer)
        return make_group(rollouts)

    figures = score([group("7", "7.0", "8", "9"), group("", "", "7", None), group(*"8887")])
    assert figures["accuracy"] == pytest.approx((2 / 4 + 1 / 3 + 1 / 4) / 3)
    assert figures["pass@2"] == pytest.approx((5 / 6 + 2 / 3 + 1 / 2) / 3)
    assert (figures["pass@4"], figures["maj@4"]) == pytest.approx((1, 2 / 3))
    assert (figures["judger_errors"], figures["no_answer"]) == pytest.approx((1, 2 / 11))


def test_evaluations_are_compared_in_one_measure():
    def scores(*pairs):
        rows = [{"eval/accuracy": accuracy, "eval/reward": reward} for accuracy, reward in pairs]
        return eval_scores([row | {"step": step} for step, row in enumerate([*rows, {}])])

    all_cut_off, all_failed = (0.0, -1.0), (None, None)
    assert scores((None, -0.5), all_cut_off, (None, -0.2)) == {0: -0.5, 1: -1.0, 2: -0.2}
    assert scores((0.25, -0.5), all_cut_off, all_failed) == {0: 0.25, 1: 0.0}


def test_named_sets_have_their_own_sampling_and_leave_training_as_it_was(with_sets):
    assert train("schedule=synchronous") == 0
    rows = [row for row in lines("metrics.jsonl") if "eval/accuracy" in row]
    assert [row["step"] for row in rows] == [0, 2, 3]
    for row in rows:
        samples = lines(f"samples/eval-{row['step']:06d}.jsonl")
        assert {version for s in samples for version, _ in s["versions"]} == {row["step"]}
        assert row["eval/accuracy"] == row["eval/greedy/accuracy"]
        for name, count, limit in (("greedy", 6, 24), ("sampled", 24, 9)):
            own = [sample for sample in samples if sample["set"] == name]
            assert len(own) == count and max(sample["tokens"] for sample in own) <= limit
            assert row[f"eval/{name}/accuracy"] == pytest.approx(fmean(s["correct"] for s in own))
            assert row[f"eval/{name}/custom/digits"] == sum(
                s["response"][:1].isdigit() for s in own
            )
        assert len({sample["response"] for sample in own}) > 12
        assert row["eval/sampled/accuracy_low"] <= row["eval/sampled/accuracy"]
        assert row["eval/sampled/accuracy"] <= row["eval/sampled/pass@4"]
    assert train("schedule=synchronous", "evaluator=none", "work_dir=without") == 0
    assert lines("samples/step-*") == lines("samples/step-*", "without")
    assert weights("runs/tiny/hf/final").equal(weights("without/hf/final"))


def test_eval_gives_an_export_the_figures_that_its_run_gave_it(with_sets, monkeypatch, capsys):
    assert train("steps=1") == 0
    capsys.readouterr()
    monkeypatch.delenv("DATA_PATH")
    command = ["eval", "tiny.py", "model.path=runs/tiny/hf/final", "work_dir=unused"]
    assert run_command([*command, "--samples", "saved.jsonl"]) == 0
    last = lines("metrics.jsonl")[-1]
    assert json.loads(capsys.readouterr().out) == {k: last[k] for k in last if k[:5] == "eval/"}
    responses = [row["response"] for row in lines("samples/eval-000001.jsonl")]
    assert [row["response"] for row in lines("saved.jsonl", ".")] == responses
    assert not Path("unused").exists()
    assert run_command([*command, "--samples", "saved.jsonl"]) == 2


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize(
    ("kind", "body", "message"),
    [
        ("def", "1 / 0", "ZeroDivisionError"),
        ("async def", "raise asyncio.CancelledError", "CancelledError"),
        ("async def", "raise SystemExit", "SystemExit"),
        ("async def", "await asyncio.Event().wait()", "no result in 2 s (tiny.py, line"),
    ],
)
def test_a_metric_function_that_fails_costs_only_its_own_figure(
    kind, body, message, capsys, monkeypatch
):
    monkeypatch.setattr("xdapo.orchestrator.evaluator._METRICS_S", 2)
    function = f"import asyncio\n{kind} fail(samples):\n    {body}\n"
    Path("tiny.py").write_text(function + CONFIG.replace("every=2", "metrics=fail"))
    assert train("steps=1") == 0
    warning = capsys.readouterr().err.partition("evaluator.metrics failed, and is left out")[2]
    assert message in warning
    assert all("eval/accuracy" in row for row in lines("metrics.jsonl"))


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("evaluator.sets.greedy.samples=4", "need a temperature"),
        ("evaluator.temperature=1", "each of evaluator.sets has its own"),
        ("evaluator.sets.greedy.max_tokens=9999", "exceeds the model's context"),
        ("evaluator.sets.new.data=absent.jsonl", "no data file at absent.jsonl"),
        ("evaluator=none", "evaluator is off"),
    ],
)
def test_an_evaluation_that_cannot_work_is_refused(with_sets, override, cause, capsys):
    assert run_command(["eval", "tiny.py", override]) == 2
    assert cause in capsys.readouterr().err

"""Serves the score of each evaluation problem, for the grid and for comparing two evaluations."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import partial

from xdapo.checkpoint.folder import sample_file
from xdapo.monitor.dashboard.accuracy import reward_only_prefixes
from xdapo.monitor.dashboard.reader import Row, RunReader, number
from xdapo.monitor.dashboard.samples import previews

_MAX_COLUMNS = 32
_FEW_COLUMNS = 4
_KINDS = ("lost", "learnt", "unsolved", "solved", "no verdict")


@dataclass
class _Result:
    """Sums up the responses to one problem in one evaluation."""

    problem: str = ""
    judged: int = 0  # the responses that are right or wrong
    right: int = 0
    rewarded: int = 0  # the responses that have a reward
    reward: float = 0.0  # their sum
    is_episode: bool = False


def grid_steps(reader: RunReader) -> list[int]:
    """Returns the steps of the evaluations that the grid shows: every 2^n-th, and the last.

    With a power of two, a new evaluation seldom changes the choice.
    """
    steps, stride = reader.sample_steps()["eval"], 1
    while len(steps) > (_MAX_COLUMNS - 1) * stride:
        stride *= 2
    return sorted({*steps[::stride], *steps[-1:]})


def grid(reader: RunReader, steps: list[int] | None = None) -> Row:
    """Returns the problems of each evaluation set, with their results at each of `steps`.

    A problem's `sums` over its `judged` responses give its exact mean at each step. They are of
    right answers, or of rewards if the set's `measure` says so.
    """
    if steps is None:
        steps = grid_steps(reader)
        reader.forget("results", keep={sample_file("eval", step) for step in steps})
    sets: defaultdict[str, dict[str, list[_Result]]] = defaultdict(dict)
    absent = _Result()
    for column, step in enumerate(steps):
        path = sample_file("eval", step)
        results = reader.cached(path, "results", partial(_read_results, reader, path))
        for (name, key), result in results.items():
            sets[name].setdefault(key, [absent] * len(steps))[column] = result
    # The figures of a set with no name are directly under "eval/".
    reward_only = {"eval/default/" if p == "eval/" else p for p in reward_only_prefixes(reader)}
    shown = {name: _shown_set(p, f"eval/{name}/" in reward_only) for name, p in sets.items()}
    return {"steps": steps, "sets": shown}


def _read_results(reader: RunReader, path: str) -> dict[tuple[str, str], _Result]:
    """Returns the result of each problem of one evaluation, by set and id."""
    results: defaultdict[tuple[str, str], _Result] = defaultdict(_Result)
    for _, row in reader.lines(path):
        result = results[str(row.get("set", "default")), str(row.get("problem_id"))]
        # An episode that failed at its start has no prompt.
        result.problem = result.problem or str(row.get("problem", ""))
        result.is_episode = "conversation" in row
        if isinstance(row.get("correct"), bool):
            result.judged += 1
            result.right += row["correct"]
        if (reward := number(row.get("reward"))) is not None:
            result.rewarded += 1
            result.reward += reward
    short = previews(result.problem for result in results.values())
    for result in results.values():
        result.problem = short[result.problem]
    return dict(results)


def _shown_set(results: dict[str, list[_Result]], is_reward_only: bool) -> Row:
    """Counts a set's problems by kind, and sorts them: lost first, then the easiest of a kind."""
    if not is_reward_only:
        results = {key: list(map(_with_unmarked_as_wrong, row)) for key, row in results.items()}
    by_reward = is_reward_only or any(
        r.rewarded > r.judged for row in results.values() for r in row
    )
    problems: list[Row] = []
    for key, row in results.items():
        scores = [r.right / r.judged if r.judged and not is_reward_only else None for r in row]
        problems.append(
            {
                "id": key,
                "problem": next((r.problem for r in row if r.problem), f"(no prompt: {key})"),
                "kind": _kind(scores),
                "scores": [None if score is None else round(score, 2) for score in scores],
                "sums": [number(round(r.reward, 6)) if by_reward else r.right for r in row],
                "judged": [r.rewarded if by_reward else r.judged for r in row],
            }
        )
    problems.sort(key=lambda p: (_KINDS.index(p["kind"]), -sum(filter(None, p["scores"]))))
    counts = dict.fromkeys(_KINDS[:-1], 0) | Counter(problem["kind"] for problem in problems)
    measure = "reward" if by_reward else "accuracy"
    return {"measure": measure, "counts": counts, "problems": problems}


def _with_unmarked_as_wrong(result: _Result) -> _Result:
    """Counts episodes as the run's accuracy does, since a game may mark only its wins."""
    return replace(result, judged=result.rewarded) if result.is_episode else result


def _kind(scores: list[float | None]) -> str:
    """Returns which of `_KINDS` a problem is, from its accuracy at each evaluation."""
    if (last := scores[-1]) is None:
        return "no verdict"
    known = [score for score in scores if score is not None]
    # A long series has lucky samples, so there a level counts only if it held twice in a row.
    held = known if len(known) <= _FEW_COLUMNS else [known[0], *map(min, known, known[1:])]
    if round(max(held) - last, 2) >= 0.5:
        return "lost"
    if round(last - known[0], 2) >= 0.5:
        return "learnt"
    return "solved" if last >= 0.5 else "unsolved"

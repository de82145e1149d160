"""Run folders that are written directly, for what a tiny model would never generate."""

import json
from collections import defaultdict
from statistics import fmean

from xdapo.utils.disk import write_atomically


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, (json.dumps(row).encode() + b"\n" for row in rows))


def sample(number, correct=True, **changes):
    """Returns a row of `samples/` for the problem with that number."""
    return {
        "problem_id": f"id{number}",
        "group": number,
        "problem": f"Problem {number}?",
        "gold": "7",
        "response": f"Response {number}.",
        "answer": "7" if correct else "8",
        "correct": correct,
        "reward": None if correct is None else float(correct),
        "finish": "stop",
        "tokens": 3,
        "versions": [[0, 3]],
        "fate": "trained",
    } | changes


class MadeUpRun:
    """Writes samples, and the metrics that a run would have recorded with them."""

    def __init__(self, path, **experiment):
        self.path, self.rows = path, {}
        write(path / "config.json", [{"experiment": experiment}])

    def record(self, step, metrics):
        self.rows[step] = self.rows.get(step, {"step": step}) | metrics
        write(self.path / "metrics.jsonl", [self.rows[each] for each in sorted(self.rows)])
        return self

    def train(self, step, samples):
        write(self.path / f"samples/step-{step:06d}.jsonl", samples)
        return self.record(step, {"time/step_s": 1, "rollout/reward": step})

    def evaluate(self, step, **sets):
        """Each set is a list of samples. A single one named `default` has no name."""
        rows = [row | {"set": name, "fate": "evaluated"} for name in sets for row in sets[name]]
        write(self.path / f"samples/eval-{step:06d}.jsonl", rows)
        by_prefix = {"eval/": next(iter(sets.values()))}
        if list(sets) != ["default"]:
            by_prefix |= {f"eval/{name}/": samples for name, samples in sets.items()}
        for prefix, samples in by_prefix.items():
            self.record(step, {prefix + key: value for key, value in _figures(samples).items()})
        return self


def _figures(samples):
    marks = defaultdict(list)
    for row in samples:
        if row["correct"] is not None:
            marks[row["problem_id"]].append(row["correct"])
    return {
        "accuracy": fmean(map(fmean, marks.values())) if marks else None,
        "reward": fmean(row["reward"] for row in samples if row["reward"] is not None),
        "cut_off": fmean(row["finish"] == "length" for row in samples),
        "mean_tokens": 3,
    }

"""Everything that a release offered is still there, with the same defaults."""

import json
import re
from pathlib import Path

import pytest
from paths import TESTS
from project import judge_with, lines, train
from surface import documented_metrics, surface
from tiny import save_teacher

RELEASES = {p.stem: json.loads(p.read_text()) for p in TESTS.glob("releases/*")}
ON_RAY = {"engine/restarts", "mismatch/load_abs_mean"}  # launcher.checked_steps reads them
FIGURES = ["accuracy", "pass@2", "maj@2"]
FIGURES += [f"{figure}_{end}" for figure in FIGURES for end in ("low", "high")]
FIGURES += ["reward", "mean_tokens", "cut_off", "no_answer", "judger_errors", "problems", "samples"]


@pytest.mark.parametrize("release", RELEASES)
def test_names_fields_defaults_and_flags_of_a_release_are_kept(release):
    then, now = RELEASES[release], surface()
    for kind in ("names", "metrics"):
        assert set(then[kind]) <= set(now[kind])
    for kind in ("arguments", "environment"):
        assert then[kind].items() <= now[kind].items()
    for name, field in then["fields"].items():
        assert now["fields"][name]["default"] == field["default"], name
        assert set(field["choices"]) <= set(now["fields"][name]["choices"]), name


def test_a_run_writes_exactly_the_documented_metrics(project):
    talks = "experiment = experiment.replace(agent=c.Dialogue(reply=lambda messages, answer: None))"
    verdict = "xdapo.Verdict(reward=len(response) % 2, correct=len(response) % 2 == 1, answer='1')"
    judge_with(verdict)
    Path("tiny.py").write_text(f"import xdapo\n{Path('tiny.py').read_text()}{talks}")
    options = ["loss.critic={}", "loss.kl_coef=0.1", "curriculum={}", "temperature_control={}"]
    options += ["filter.rest=true", f"teacher.path={save_teacher('teacher')}"]
    assert train("steps=1", "evaluator.samples=2", "evaluator.temperature=1", *options) == 0
    written = set(lines("metrics.jsonl")[-1]) - {"step"}
    documented = {re.sub("/N$", f"/{n}", key) for key in documented_metrics() for n in (0, 1)}
    documented = {key.replace("NAME", "overlong") for key in documented}
    assert written == documented - ON_RAY | {f"eval/{figure}" for figure in FIGURES}

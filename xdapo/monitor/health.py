"""Turns a run's metrics into warnings with advice. docs/dashboard.md gives each threshold."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from xdapo.monitor.metrics import has_accuracy, is_training_row, set_prefixes

Rows = Sequence[Mapping[str, Any]]
Settings = dict[str, Any]  # by dotted path
Findings = Iterator[tuple[str, str, dict[str, Any]]]  # name, symptom, and whether each remedy fits

_RECENT_STEPS = 5
_MIN_STEPS = 3
_MAX_CUT_OFF, _MAX_NO_ANSWER, _MAX_UNJUDGED = 0.5, 0.25, 0.25  # fractions of the responses


def check_health(rows: Rows, settings: Settings) -> dict[str, str]:
    """Returns the text of each warning, by a name that stays the same as its figures change."""
    steps = [row for row in rows if is_training_row(row)]
    findings = list(_check_evaluation(rows, settings))
    if len(steps) >= _MIN_STEPS:
        for check in (_check_responses, _check_waste, _check_drift, _check_idleness):
            findings += check(steps, settings)
    found = {}
    for name, symptom, remedies in findings:
        advice = ", or ".join(remedy for remedy, fits in remedies.items() if fits)
        found[name] = f"{symptom}. {advice[0].upper()}{advice[1:]}" if advice else symptom
    return found


def flatten_settings(section: Any, prefix: str = "") -> Settings:
    """Flattens a config's JSON into one dict, with keys such as "trainer.lr"."""
    settings: Settings = {}
    if not isinstance(section, dict):
        return settings
    for key, value in section.items():
        if isinstance(value, dict) and value:
            settings |= flatten_settings(value, f"{prefix}{key}.")
        else:
            settings[prefix + key] = value
    return settings


def _number_setting(settings: Settings, key: str, default: float = 0) -> float:
    value = settings.get(key)
    return value if isinstance(value, int | float) else default


def _values(rows: Rows, key: str) -> list[float]:
    return [row[key] for row in rows if row.get(key) is not None]


def _mean(rows: Rows, key: str) -> float:
    return fmean(_values(rows, key) or [0.0])


def _check_responses(steps: Rows, settings: Settings) -> Findings:
    """Warns of responses that are cut off, or in which the judger finds no answer."""
    recent = steps[-_RECENT_STEPS:]
    if (fraction := _mean(recent, "rollout/cut_off")) > _MAX_CUT_OFF:
        has_penalty = settings.get("overlong.buffer_tokens")
        may_penalise = "teacher.path" not in settings or _values(recent, "rollout/reward")
        remedies = {
            "raise sampler.max_tokens": True,
            "set overlong.buffer_tokens to teach shorter ones": may_penalise and not has_penalty,
            "raise overlong.penalty to teach shorter ones": has_penalty,
        }
        yield "cut_off", f"{fraction:.0%} of responses are cut off at the limit", remedies
    if (fraction := _mean(recent, "rollout/no_answer")) > _MAX_NO_ANSWER:
        symptom = f"The judger finds no answer in {fraction:.0%} of responses"
        yield "no_answer", symptom, _no_answer_remedies(settings)


def _no_answer_remedies(settings: Settings) -> dict[str, bool]:
    remedies = {"ask for a format in data.template": True}
    for key, value in settings.items():
        if not key.startswith("judger."):  # this lets a combination's inner judgers through
            continue
        if key.endswith(".extract"):
            remedies[f"set {key}=last_number"] = value == "stated"
        elif key.endswith(".after"):
            remedies[f"check that responses hold {key}"] = bool(value)
    return remedies


def _check_evaluation(rows: Rows, settings: Settings) -> Findings:
    """Warns of each set whose latest score says more of a limit or the judger than of the model."""
    row = next((row for row in reversed(rows) if any(key.startswith("eval/") for key in row)), None)
    if row is None:
        return
    for name, prefix in set_prefixes([row]).items():
        cut_off, no_answer, errors, problems, samples = (
            row.get(prefix + figure) or 0
            for figure in ("cut_off", "no_answer", "judger_errors", "problems", "samples")
        )
        title = "the evaluation" if prefix == "eval/" else f"the evaluation of {name}"
        where = f"In {title} at step {row['step']}"
        if cut_off > _MAX_CUT_OFF:
            section = "evaluator" if name == "default" else f"evaluator.sets.{name}"
            symptom = f"{where}, {cut_off:.0%} of responses are cut off at the limit"
            yield f"{prefix}cut_off", symptom, {f"raise {section}.max_tokens": True}
        elif no_answer > _MAX_NO_ANSWER:
            symptom = f"{where}, the judger finds no answer in {no_answer:.0%} of responses"
            yield f"{prefix}no_answer", symptom, _no_answer_remedies(settings)
        if (total := problems * samples) and errors / total > _MAX_UNJUDGED:
            symptom = f"{where}, the judger failed on {errors} of {total} responses"
            if settings.get("agent.kind"):  # the environment or a tool may be the cause
                symptom = f"{where}, {errors} of {total} episodes failed"
            yield f"{prefix}judger_errors", symptom, {"read the errors in the samples": True}


def _check_waste(steps: Rows, settings: Settings) -> Findings:
    """Warns of generated tokens that are filtered out or expire."""
    recent = steps[-_RECENT_STEPS:]
    judged = _mean(recent, "rollout/groups_judged") if "filter.kind" in settings else 0
    if judged and (fraction := 1 - _mean(recent, "rollout/groups_kept") / judged) > 0.75:
        other = "harder" if _mean(recent, "rollout/accuracy") > 0.5 else "easier"
        by_verdict = settings.get("filter.metric") in ("correct", "reward")
        by_verdict &= has_accuracy(recent, "rollout/")
        has_keep_function = settings.get("filter.keep")
        is_resting = settings.get("filter.rest")
        remedies = {
            "let filter.keep accept more": has_keep_function,
            f"use {other} problems in data.train": by_verdict and not has_keep_function,
            "choose a filter.metric that varies more": not by_verdict and not has_keep_function,
            "raise sampler.samples": True,
            "set filter.rest=true, which saves from the second epoch on": not is_resting,
        }
        yield "filtered", f"{fraction:.0%} of groups are filtered out as alike", remedies
    before = steps[-_RECENT_STEPS - 1] if len(steps) > _RECENT_STEPS else {}
    expired, generated = (
        (recent[-1].get(key) or 0) - (before.get(key) or 0)
        for key in ("tokens/expired", "tokens/generated")
    )
    if generated > 0 and (fraction := expired / generated) > 0.2:
        is_synchronous = settings.get("schedule.kind") == "synchronous"
        remedies = {
            "lower schedule.oversample": _number_setting(settings, "schedule.oversample") > 0,
            "raise schedule.max_staleness": "schedule.max_staleness" in settings,
            "set schedule=colocated, which keeps spare groups for the next step": is_synchronous,
        }
        yield "expired", f"{min(fraction, 1):.0%} of generated tokens expire untrained", remedies


def _check_drift(steps: Rows, settings: Settings) -> Findings:
    """Warns of entropy collapse, and of a growing gap between engine and trainer log-probs."""

    def first_and_last(key: str) -> tuple[float, float]:
        values = _values(steps, key)
        count = min(_RECENT_STEPS, len(values) // 2)
        return (fmean(values[:count]), fmean(values[-count:])) if count else (0.0, 0.0)

    then, now = first_and_last("train/entropy")
    if now < min(then / 4, 0.1):
        updates = _number_setting(settings, "trainer.updates") * _number_setting(
            settings, "trainer.passes"
        )
        remedies = {
            "go back to a checkpoint before the fall and lower trainer.lr": True,
            "raise loss.entropy_coef": True,
            "raise loss.clip_high": updates > 1,  # a step's first update is never clipped
        }
        yield "entropy", f"Entropy is collapsing, from {then:.2g} to {now:.2g}", remedies
    then, now = first_and_last("mismatch/fresh_abs_mean")
    if now > max(3 * then, 0.01):
        gap = f"The gap between the engine's and the trainer's log-probs grew from {then:.2g}"
        dtype, on_cpu = settings.get("model.dtype"), settings.get("resources.device") == "cpu"
        remedies = {
            "lower trainer.lr": True,
            "set engine.quantization=none": bool(settings.get("engine.quantization")),
            "set loss.tis_cap": not settings.get("loss.tis_cap"),
            "set model.dtype=float32": dtype == "bfloat16" or (dtype == "auto" and not on_cpu),
        }
        yield "mismatch", f"{gap} to {now:.2g}", remedies


def _check_idleness(steps: Rows, settings: Settings) -> Findings:
    """Warns when the trainer or the engines of a disaggregated run are mostly idle."""
    recent = steps[-_RECENT_STEPS:]
    step, waiting, overlap = (_mean(recent, f"time/{k}_s") for k in ("step", "rollout", "overlap"))
    if not step or settings.get("schedule.kind") != "disaggregated":
        return
    can_lower, can_raise = _movable_trainers(settings)
    allow_overlap = {  # without it, nothing is generated during training
        "raise schedule.oversample to 1": _number_setting(settings, "schedule.oversample") < 1,
        "raise schedule.max_staleness": not settings.get("schedule.max_staleness"),
    }
    colocate = "set schedule=colocated, so that all devices do both jobs"
    if (fraction := waiting / step) > 0.6:
        remedies = allow_overlap | {"lower schedule.trainers": can_lower, colocate: not can_lower}
        yield "trainer_idle", f"The trainer waits for rollouts {fraction:.0%} of the time", remedies
    if (fraction := 1 - (waiting + overlap) / step) > 0.6:
        remedies = allow_overlap | {"raise schedule.trainers": can_raise, colocate: not can_raise}
        yield "engines_idle", f"The engines have no work {fraction:.0%} of the time", remedies


def _movable_trainers(settings: Settings) -> tuple[bool, bool]:
    """Returns whether there could be fewer training devices, and whether there could be more.

    Devices move in whole sequence-parallel groups and whole tensor-parallel engines.
    """
    sizes = ("trainer.sequence_parallel", "engine.tensor_parallel")
    unit = math.lcm(*(int(_number_setting(settings, key, 1)) for key in sizes))
    per_node = _number_setting(
        settings, "resources.workers_per_node", math.inf
    )  # "all" may be any number
    devices = _number_setting(settings, "resources.nodes", 1) * per_node
    if trainers := _number_setting(settings, "schedule.trainers"):
        return trainers > unit, trainers + unit < devices
    return devices / 3 > 1.5 * unit, 2 * unit < devices  # by default, about a third train

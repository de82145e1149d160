"""Plain-word warnings from a run's metrics. docs/dashboard.md gives each one's threshold."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from xdapo.monitor.metrics import has_accuracy

Rows = Sequence[Mapping[str, Any]]
Settings = dict[str, Any]  # by dotted path
Findings = Iterator[tuple[str, str, dict[str, Any]]]  # name, symptom, and whether each remedy fits

_WINDOW, _FEWEST = 5, 3  # steps


def check_health(rows: Rows, settings: Settings) -> dict[str, str]:
    """By a name that stays the same while the figures in the text change."""
    steps = [row for row in rows if "time/step_s" in row]
    if len(steps) < _FEWEST:
        return {}
    found = {}
    for check in (_responses, _waste, _drift, _idleness):
        for name, symptom, remedies in check(steps, settings):
            advice = ", or ".join(remedy for remedy, fits in remedies.items() if fits)
            found[name] = f"{symptom}. {advice[0].upper()}{advice[1:]}" if advice else symptom
    return found


def dotted(section: Any, prefix: str = "") -> Settings:
    """A config's JSON, flattened."""
    settings: Settings = {}
    for key, value in section.items() if isinstance(section, dict) else ():
        is_section = isinstance(value, dict) and value
        settings |= dotted(value, f"{prefix}{key}.") if is_section else {prefix + key: value}
    return settings


def _amount(settings: Settings, key: str, default: float = 0) -> float:
    return value if isinstance(value := settings.get(key), int | float) else default


def _values(rows: Rows, key: str) -> list[float]:
    return [row[key] for row in rows if row.get(key) is not None]


def _mean(rows: Rows, key: str) -> float:
    return fmean(_values(rows, key) or [0.0])


def _responses(steps: Rows, settings: Settings) -> Findings:
    recent = steps[-_WINDOW:]
    if (share := _mean(recent, "rollout/cut_off")) > 0.5:
        has_penalty = settings.get("overlong.buffer_tokens")
        remedies = {
            "raise sampler.max_tokens": True,
            "set overlong.buffer_tokens to teach shorter ones": not has_penalty,
            "raise overlong.penalty to teach shorter ones": has_penalty,
        }
        yield "cut_off", f"{share:.0%} of responses are cut off at the limit", remedies
    if (share := _mean(recent, "rollout/no_answer")) > 0.25:
        remedies = {"ask for a format in data.template": True}
        for key in (key for key in settings if key.startswith("judger.")):  # inner ones too
            remedies[f"set {key}=last_number"] = (
                key[-8:] == ".extract" and settings[key] == "stated"
            )
            remedies[f"check that responses hold {key}"] = key.endswith(".after") and settings[key]
        yield "no_answer", f"The judger finds no answer in {share:.0%} of responses", remedies


def _waste(steps: Rows, settings: Settings) -> Findings:
    recent = steps[-_WINDOW:]
    judged = _mean(recent, "rollout/groups_judged") if "filter.kind" in settings else 0
    if judged and (share := 1 - _mean(recent, "rollout/groups_kept") / judged) > 0.75:
        other = "harder" if _mean(recent, "rollout/accuracy") > 0.5 else "easier"
        by_verdict = settings.get("filter.metric") in ("correct", "reward")
        by_verdict &= has_accuracy(recent, "rollout/")
        is_own = settings.get("filter.keep")
        remedies = {
            "let filter.keep accept more": is_own,
            f"use {other} problems in data.train": by_verdict and not is_own,
            "choose a filter.metric that varies more": not by_verdict and not is_own,
            "raise sampler.samples": True,
        }
        yield "filtered", f"{share:.0%} of groups are filtered out as alike", remedies
    before = steps[-_WINDOW - 1] if len(steps) > _WINDOW else {}
    expired, generated = (
        (recent[-1].get(key) or 0) - (before.get(key) or 0)
        for key in ("tokens/expired", "tokens/generated")
    )
    if generated > 0 and (share := expired / generated) > 0.2:
        is_synchronous = settings.get("schedule.kind") == "synchronous"
        remedies = {
            "lower schedule.oversample": _amount(settings, "schedule.oversample") > 0,
            "raise schedule.max_staleness": "schedule.max_staleness" in settings,
            "set schedule=colocated, which keeps spare groups for the next step": is_synchronous,
        }
        yield "expired", f"{min(share, 1):.0%} of generated tokens expire untrained", remedies


def _drift(steps: Rows, settings: Settings) -> Findings:
    def first_and_last(key: str) -> tuple[float, float]:
        values = _values(steps, key)
        count = min(_WINDOW, len(values) // 2)
        return (fmean(values[:count]), fmean(values[-count:])) if count else (0.0, 0.0)

    then, now = first_and_last("train/entropy")
    if now < min(then / 4, 0.1):
        updates = _amount(settings, "trainer.updates") * _amount(settings, "trainer.passes")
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


def _idleness(steps: Rows, settings: Settings) -> Findings:
    recent = steps[-_WINDOW:]
    step, waiting, overlap = (_mean(recent, f"time/{k}_s") for k in ("step", "rollout", "overlap"))
    if not step or settings.get("schedule.kind") != "disaggregated":
        return
    can_lower, can_raise = _movable_trainers(settings)
    room = {  # without it, nothing is generated during training
        "raise schedule.oversample to 1": _amount(settings, "schedule.oversample") < 1,
        "raise schedule.max_staleness": not settings.get("schedule.max_staleness"),
    }
    share_devices = "set schedule=colocated, so that all devices do both jobs"
    if (share := waiting / step) > 0.6:
        remedies = room | {"lower schedule.trainers": can_lower, share_devices: not can_lower}
        yield "trainer_idle", f"The trainer waits for rollouts {share:.0%} of the time", remedies
    if (share := 1 - (waiting + overlap) / step) > 0.6:
        remedies = room | {"raise schedule.trainers": can_raise, share_devices: not can_raise}
        yield "engines_idle", f"The engines have no work {share:.0%} of the time", remedies


def _movable_trainers(settings: Settings) -> tuple[bool, bool]:
    """Whether there could be fewer, and more. They come in whole teams and whole engines."""
    sizes = ("trainer.sequence_parallel", "engine.tensor_parallel")
    unit = math.lcm(*(int(_amount(settings, key, 1)) for key in sizes))
    per_node = _amount(settings, "resources.workers_per_node", math.inf)  # "all" may be any number
    devices = _amount(settings, "resources.nodes", 1) * per_node
    if trainers := _amount(settings, "schedule.trainers"):
        return trainers > unit, trainers + unit < devices
    return devices / 3 > 1.5 * unit, 2 * unit < devices  # by default, about a third train

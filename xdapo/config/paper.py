"""The recipe of the DAPO paper (arXiv 2503.14476), and how an experiment differs from it."""

from typing import Any

from xdapo import config as c

# Only what the paper states. Among other things it names no AdamW betas or weight decay.
_PAPER: dict[str, Any] = {
    "model.path": "Qwen/Qwen2.5-32B",
    "model.lora": None,
    "agent": None,
    "teacher": None,
    "engine.quantization": None,
    "sampler.prompts": 512,
    "sampler.samples": 16,
    "sampler.max_tokens": 20480,
    "sampler.temperature": 1.0,
    "sampler.top_p": 1.0,
    "sampler.top_k": None,
    "temperature_control": None,
    "augmentation": None,
    "curriculum": None,
    "progress_bonus": 0.0,
    "schedule.kind": "synchronous",
    "filter.metric": "correct",
    "filter.keep": None,
    "filter.rest": False,
    "judger.kind": "strict",
    "overlong.buffer_tokens": 4096,
    "overlong.penalty": 1.0,
    "overlong.filter": False,
    "loss.type": "vanilla",
    "loss.advantage": "group",
    "loss.critic": None,
    "loss.clip_low": 0.2,
    "loss.clip_high": 0.28,
    "loss.dual_clip": None,
    "loss.old_logprobs": "trainer",
    "loss.tis_cap": None,
    "loss.kl_coef": 0.0,
    "loss.entropy_coef": 0.0,
    "trainer.lr": 1e-6,
    "trainer.lr_schedule": "constant",
    "trainer.warmup": 20,
    "trainer.updates": 16,
    "trainer.passes": 1,
    "trainer.routing_replay": False,
    "evaluator.samples": 32,
    "evaluator.temperature": 1.0,
    "evaluator.top_p": 0.7,
}


def differences(experiment: c.Experiment) -> dict[str, dict[str, Any]]:
    """Returns the experiment's value ("here") and the paper's for each field in which they differ.

    A section that is off is listed once, in place of its fields.
    """
    found: dict[str, dict[str, Any]] = {}
    for field, in_paper in _PAPER.items():
        section, _, name = field.partition(".")
        value = getattr(experiment, section)
        if name:
            if value is None:
                found[section] = {"here": None, "paper": "on"}
                continue
            value = getattr(value, name)
        if value != in_paper:
            found[field] = {"here": _as_scalar(value), "paper": in_paper}
    return found


def _as_scalar(value: object) -> str | float | None:
    """Returns a scalar as it is, a function's name, or "on" for a section."""
    if value is None or isinstance(value, str | int | float):
        return value
    return getattr(value, "__name__", "on")

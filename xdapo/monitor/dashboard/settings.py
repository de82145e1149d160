"""Serves a run's model, data and settings from its config.json, with secrets hidden."""

import json
from typing import Any

from xdapo.monitor.dashboard.reader import Row, RunReader
from xdapo.monitor.health import Settings, flatten_settings
from xdapo.monitor.secrets import without_secrets

_IDENTITY_FIELDS = ("name", "work_dir")  # they tell runs apart, and are no difference between them


def settings_as_text(reader: RunReader) -> dict[str, str]:
    """Returns a run's settings by dotted path, each as JSON text."""
    settings = _settings(reader).items()
    return {k: json.dumps(v, ensure_ascii=False) for k, v in settings if k not in _IDENTITY_FIELDS}


def describe(reader: RunReader) -> Row:
    """Returns what a run is in a few lines, all of its settings, and its libraries' versions."""
    settings = _settings(reader)
    lora_rank = settings.get("model.lora.rank")
    model = _source(settings, "model.path")
    summary = {
        "Model": f"{model}, with LoRA of rank {lora_rank}" if lora_rank else model,
        "Started from": settings.get("checkpoint.start_from"),
        "Training data": _source(settings, "data.train"),
        "Evaluation data": _evaluation_data(settings),
        "Environment": settings.get("agent.factory"),
        "Agent": settings.get("agent.function") or settings.get("agent.reply"),
        "Tools": ", ".join(map(str, settings.get("agent.functions") or [])),
        "Judger": settings.get("judger.function") or settings.get("judger.kind"),
    }
    return {
        "summary": {title: str(text) for title, text in summary.items() if text},
        "settings": settings_as_text(reader),
        "versions": flatten_settings(reader.document("config.json").get("versions")),
    }


def _settings(reader: RunReader) -> Settings:
    return flatten_settings(without_secrets(reader.document("config.json").get("experiment")))


def _source(settings: Settings, key: str) -> str:
    """Returns the paths under a setting, which may hold one source or a list of them."""
    value: Any = settings.get(key) or settings.get(f"{key}.path") or []
    sources = value if isinstance(value, list) else [value]
    return ", ".join(str(item.get("path") if isinstance(item, dict) else item) for item in sources)


def _evaluation_data(settings: Settings) -> str:
    if "evaluator.every" not in settings:
        return ""
    names = dict.fromkeys(
        key.split(".")[2] for key in settings if key.startswith("evaluator.sets.")
    )
    own = _source(settings, "data.eval")
    default = own or "held out from the training data"
    named = [f"{n}: {_source(settings, f'evaluator.sets.{n}.data') or default}" for n in names]
    return "; ".join([default, *named] if own or not named else named)

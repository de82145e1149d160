"""`key=value` overrides. They are validated together, so one may depend on another."""

import ast
import json
from collections.abc import Sequence
from types import NoneType
from typing import Any, get_args

from xdapo.config.base import Section
from xdapo.config.data import Data, Source
from xdapo.config.experiment import Experiment
from xdapo.config.loss import retyped
from xdapo.config.messages import unknown
from xdapo.config.reporting import EvalSet, Evaluator
from xdapo.errors import InputError

_NONE = ("none", "None", "null")
_RUN_LENGTHS = {"steps": "epochs", "epochs": "steps"}


def apply_overrides(experiment: Experiment, overrides: Sequence[tuple[str, str]]) -> Experiment:
    values = _unfold(experiment)
    overrides = [(key.removesuffix(".kind"), text) for key, text in overrides]
    keys = dict(overrides)
    # Kinds first, so that `schedule.oversample=1 schedule=synchronous` loses nothing.
    # Likewise the loss's type, and a source or an inner section before its own fields.
    for key, text in sorted(overrides, key=lambda o: (o[0].count("."), o[0] != "loss.type")):
        for section, value in keys.items():
            if value in _NONE and key.startswith(f"{section}."):
                raise InputError(f"{key}={text} has no effect with {section}=none")
        if key == "loss.type":
            values["loss"] = retyped(values["loss"], text)
        if key.startswith("loss.critic") and text not in _NONE and "loss.advantage" not in keys:
            values["loss"].pop("advantage", None)  # the critic takes its place
        try:
            _assign(values, key.split("."), text)
        except LookupError as error:
            raise InputError(f"{key}={text}: {error.args[0]}") from None
        if key in _RUN_LENGTHS and text not in _NONE and _RUN_LENGTHS[key] not in keys:
            values[_RUN_LENGTHS[key]] = None
    return Experiment.model_validate(values)


def _unfold(section: Section) -> dict[str, Any]:
    return {name: _unfold(v) if isinstance(v, Section) else v for name, v in section}


def _assign(values: dict[str, Any], path: list[str], text: str) -> None:
    name, *rest = path
    annotation = _annotation(Experiment, name)
    kinds = {_kind(option): option for option in _sections(annotation)}
    if not kinds:
        _set(values, Experiment, path, text)
    elif rest:
        if values[name] is None:  # setting a field turns its section on
            values[name] = {} if None in kinds else {"kind": next(iter(kinds))}
        section = kinds.get(values[name].get("kind")) or next(iter(kinds.values()))
        _set(values[name], section, rest, text)
    elif text in _NONE and NoneType in get_args(annotation):
        values[name] = None
    elif text in kinds:
        if (values[name] or {}).get("kind") != text:
            kept = _kept_of_engine(values[name], text) if name == "engine" else {}
            values[name] = {"kind": text, **kept}
    elif text == "{}" and None in kinds:
        values[name] = {}
    elif named := [kind for kind in kinds if kind]:
        raise LookupError(
            unknown("kind", text, named + ["none"] * (NoneType in get_args(annotation)))
        )
    else:
        raise LookupError(f"{name} is a section: set one of its fields, as in {name}.FIELD=VALUE")


def _kept_of_engine(old: dict[str, Any], kind: str) -> dict[str, Any]:
    """Returns the fields that outlive a change of the engine's kind."""
    # Quantization decides what is learnt, so it must not go with the old engine unnoticed.
    kept = {"quantization": old["quantization"]}
    if old["memory_fraction"] == "auto":  # unlike a number, it means the same for both kinds
        kept |= {"memory_fraction": "auto", "max_requests": old["max_requests"]}
        if kind == "vllm":
            kept["tensor_parallel"] = "auto"
    return kept


def _sections(annotation: Any) -> list[type[Section]]:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return [annotation]
    return [section for option in get_args(annotation) for section in _sections(option)]


def _kind(section: type[Section]) -> str | None:
    field = section.model_fields.get("kind")
    return field.default if field else None


def _annotation(section: type[Section], name: str) -> Any:
    if name not in section.model_fields:
        raise LookupError(unknown("field", name, section.model_fields))
    return section.model_fields[name].annotation


def _set(values: dict[str, Any], section: type[Section], path: list[str], text: str) -> None:
    annotation = _annotation(section, path[0])
    if section is Evaluator and path[0] == "sets" and len(path) > 2:
        sets = values["sets"] = dict(values.get("sets", {}))
        sets[path[1]] = dict(sets.get(path[1], {}))
        _set(sets[path[1]], EvalSet, path[2:], text)
        return
    if section is EvalSet and path[0] == "data":
        values["data"] = _changed_sources(values.get("data"), path[1:], text)
        return
    if section is Data and path[0] in ("train", "eval"):
        values[path[0]] = _changed_sources(values.get(path[0]), path[1:], text)
        return
    if len(path) > 1:  # into a dict, such as model.config_overrides.rope_parameters.rope_theta
        for name in path[:-1]:
            inner = {} if values.get(name) is None else values[name]  # a field turns it on
            if not isinstance(inner, dict | Section):
                raise LookupError(f"{name} has no fields")
            values[name] = values = _own_values(inner)
    is_source_path = section is Source and path == ["path"]
    if text in _NONE:
        values[path[-1]] = None
    elif is_source_path or (len(path) == 1 and _takes_text(annotation)):
        values[path[-1]] = text
    else:
        values[path[-1]] = _literal(text)


def _own_values(holder: dict[str, Any] | Section) -> dict[str, Any]:
    """A copy, so that the config's own stays as it is. Of a section, only what was set."""
    if isinstance(holder, dict):
        return dict(holder)
    return {name: value for name, value in holder if name in {*holder.model_fields_set, "kind"}}


def _changed_sources(sources: Any, path: list[str], text: str) -> Any:
    """After `data.train=PATH`, `=[...]`, `.FIELD=VALUE` or, in a list, `.0.FIELD=VALUE`."""
    if not path:
        value = _literal(text) if text.startswith(("[", "{")) else text
        return None if text in _NONE else value if isinstance(value, list | dict) else text
    if sources is None:
        raise LookupError("it has no effect, since no such source is set")
    if isinstance(sources, list | tuple):
        if path[0] not in map(str, range(len(sources))):
            raise LookupError(f"put the source's number, 0 to {len(sources) - 1}, before {path[0]}")
        changed, index = list(sources), int(path[0])
        changed[index] = _changed_sources(changed[index], path[1:], text)
        return changed
    fields = dict(sources) if isinstance(sources, dict | Source) else {"path": sources}
    _set(fields, Source, path, text)
    return fields


def _takes_text(annotation: Any) -> bool:
    """Whether this is str or an optional str, where `name=007` must stay as typed."""
    options = get_args(annotation) if NoneType in get_args(annotation) else (annotation,)
    return any(getattr(option, "__origin__", option) is str for option in options)


def _literal(text: str) -> Any:
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError):
            continue
    return text

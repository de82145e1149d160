"""Applies `key=value` overrides to an experiment.

The experiment becomes nested dicts, each override changes those, and the result is validated once.
So one override may depend on another. A bad key raises `LookupError` on the way.
"""

import ast
import json
from collections.abc import Sequence
from types import NoneType
from typing import Any, get_args

from xdapo.config.base import Section
from xdapo.config.data import Data, Source
from xdapo.config.experiment import Experiment
from xdapo.config.loss import without_type_defaults
from xdapo.config.messages import unknown_name_message
from xdapo.config.reporting import EvalSet, Evaluator
from xdapo.errors import InputError

_NONE = ("none", "None", "null")
_OTHER_RUN_LENGTH = {"steps": "epochs", "epochs": "steps"}


def apply_overrides(experiment: Experiment, overrides: Sequence[tuple[str, str]]) -> Experiment:
    """Returns a copy of the experiment with these (dotted key, text) pairs applied."""
    values = _as_dicts(experiment)
    overrides = [(key.removesuffix(".kind"), text) for key, text in overrides]
    given = dict(overrides)
    # Kinds first, so that `schedule.oversample=1 schedule=synchronous` loses nothing.
    # Likewise the loss's type, and a source or an inner section before its own fields.
    for key, text in sorted(overrides, key=lambda o: (o[0].count("."), o[0] != "loss.type")):
        for section, value in given.items():
            if value in _NONE and key.startswith(f"{section}."):
                raise InputError(f"{key}={text} has no effect with {section}=none")
        if key == "loss.type":
            values["loss"] = without_type_defaults(values["loss"], text)
        if key.startswith("loss.critic") and text not in _NONE and "loss.advantage" not in given:
            values["loss"].pop("advantage", None)  # the critic takes its place
        try:
            _apply_override(values, key.split("."), text)
        except LookupError as error:
            raise InputError(f"{key}={text}: {error.args[0]}") from None
        if key in _OTHER_RUN_LENGTH and text not in _NONE and _OTHER_RUN_LENGTH[key] not in given:
            values[_OTHER_RUN_LENGTH[key]] = None
    return Experiment.model_validate(values)


def _as_dicts(section: Section) -> dict[str, Any]:
    return {name: _as_dicts(v) if isinstance(v, Section) else v for name, v in section}


def _apply_override(values: dict[str, Any], path: list[str], text: str) -> None:
    """Applies one override: it sets a field, or turns a section on or off, or changes its kind."""
    name, *rest = path
    annotation = _annotation(Experiment, name)
    kinds = {_kind(option): option for option in _sections(annotation)}
    if not kinds:
        _set_field(values, Experiment, path, text)
    elif rest:
        if values[name] is None:  # setting a field turns its section on
            values[name] = {} if None in kinds else {"kind": next(iter(kinds))}
        section = kinds.get(values[name].get("kind")) or next(iter(kinds.values()))
        _set_field(values[name], section, rest, text)
    elif text in _NONE and NoneType in get_args(annotation):
        values[name] = None
    elif text in kinds:
        if values[name] is None or values[name].get("kind") != text:
            kept = _kept_of_engine(values[name], text) if name == "engine" else {}
            values[name] = {"kind": text, **kept}
    elif text == "{}" and None in kinds:
        values[name] = {}
    elif named := [kind for kind in kinds if kind]:
        if NoneType in get_args(annotation):
            named.append("none")
        raise LookupError(unknown_name_message("kind", text, named))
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
    """Returns the section classes that a field of this type can hold."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return [annotation]
    return [section for option in get_args(annotation) for section in _sections(option)]


def _kind(section: type[Section]) -> str | None:
    field = section.model_fields.get("kind")
    return field.default if field else None


def _annotation(section: type[Section], name: str) -> Any:
    if name not in section.model_fields:
        raise LookupError(unknown_name_message("field", name, section.model_fields))
    return section.model_fields[name].annotation


def _set_field(values: dict[str, Any], section: type[Section], path: list[str], text: str) -> None:
    """Sets the field at `path` in `values`, which holds the fields of a `section`."""
    annotation = _annotation(section, path[0])
    if section is Evaluator and path[0] == "sets" and len(path) > 2:
        sets = dict(values.get("sets", {}))
        values["sets"] = sets
        sets[path[1]] = dict(sets.get(path[1], {}))
        _set_field(sets[path[1]], EvalSet, path[2:], text)
        return
    if section is EvalSet and path[0] == "data":
        values["data"] = _changed_sources(values.get("data"), path[1:], text)
        return
    if section is Data and path[0] in ("train", "eval"):
        values[path[0]] = _changed_sources(values.get(path[0]), path[1:], text)
        return
    for name in path[:-1]:  # into a dict, such as model.config_overrides.rope_parameters.rope_theta
        inner = {} if values.get(name) is None else values[name]  # a field turns it on
        if not isinstance(inner, dict | Section):
            raise LookupError(f"{name} has no fields")
        values[name] = _editable_copy(inner)
        values = values[name]
    is_source_path = section is Source and path == ["path"]
    if text in _NONE:
        values[path[-1]] = None
    elif is_source_path or (len(path) == 1 and _takes_text(annotation)):
        values[path[-1]] = text
    else:
        values[path[-1]] = _literal(text)


def _editable_copy(container: dict[str, Any] | Section) -> dict[str, Any]:
    """Returns a dict to change in place of the config's. Of a section, it has only what was set."""
    if isinstance(container, dict):
        return dict(container)
    kept = {*container.model_fields_set, "kind"}
    return {name: value for name, value in container if name in kept}


def _changed_sources(sources: Any, path: list[str], text: str) -> Any:
    """Returns the sources after `data.train=PATH`, `=[...]`, `.FIELD=VALUE` or `.0.FIELD=VALUE`."""
    if not path:
        if text in _NONE:
            return None
        value = _literal(text) if text.startswith(("[", "{")) else text
        return value if isinstance(value, list | dict) else text  # `[ab].csv` is a glob
    if sources is None:
        raise LookupError("it has no effect, since no such source is set")
    if isinstance(sources, list | tuple):
        if path[0] not in map(str, range(len(sources))):
            raise LookupError(f"put the source's number, 0 to {len(sources) - 1}, before {path[0]}")
        changed, index = list(sources), int(path[0])
        changed[index] = _changed_sources(changed[index], path[1:], text)
        return changed
    fields = dict(sources) if isinstance(sources, dict | Source) else {"path": sources}
    _set_field(fields, Source, path, text)
    return fields


def _takes_text(annotation: Any) -> bool:
    """Returns whether this is str or an optional str, where `name=007` must stay as typed."""
    options = get_args(annotation) if NoneType in get_args(annotation) else (annotation,)
    return any(getattr(option, "__origin__", option) is str for option in options)


def _literal(text: str) -> Any:
    """Returns the text parsed as JSON or as a Python literal, or else the text itself."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError):
            continue
    return text

"""Describes the public surface as JSON. Running this file prints it, to pin a release."""

import argparse
import json
import re
from typing import Literal, get_args, get_origin

from paths import ROOT

import xdapo
from xdapo import config as c
from xdapo.cli import _parser
from xdapo.config.base import Section
from xdapo.config.loading import ENVIRONMENT


def choices(annotation):
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for option in get_args(annotation) for choice in choices(option)]


def describe_field(field):
    default = "required" if field.is_required() else field.get_default(call_default_factory=True)
    if isinstance(default, Section):
        changed = default.model_dump(exclude_defaults=True)
        default = f"{type(default).__name__}({changed or ''})"
    return {"default": repr(default), "choices": choices(field.annotation)}


def describe_arguments(command):
    return {
        "/".join(action.option_strings) or action.dest: repr((action.nargs, action.default))
        for action in command._actions
        if action.dest != "help"
    }


def documented_metrics():
    table = (ROOT / "docs/runs.md").read_text().split("## ")[1]
    return set(re.findall(r"`(\w+/[\w/]+)`", table))


def surface():
    [commands] = (a for a in _parser()._actions if isinstance(a, argparse._SubParsersAction))
    sections = {name: own for name in c.__all__ if isinstance(own := getattr(c, name), type)}
    names = [f"xdapo.{name}" for name in xdapo.__all__] + [f"c.{name}" for name in c.__all__]
    return {
        "names": sorted(names),
        "fields": {
            f"{name}.{key}": describe_field(field)
            for name, section in sections.items()
            for key, field in section.model_fields.items()
        },
        "arguments": {
            f"{name} {key}": value
            for name, command in commands.choices.items()
            for key, value in describe_arguments(command).items()
        },
        "environment": ENVIRONMENT,
        "metrics": sorted(documented_metrics()),
    }


if __name__ == "__main__":
    print(json.dumps(surface(), indent=1))

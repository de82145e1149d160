"""Holds docs/from_trl_and_verl.md to the config, the metrics and the judger."""

import re
from ast import literal_eval
from typing import get_args

from paths import ROOT
from pydantic import BaseModel, TypeAdapter

from xdapo import config as c

PAGE = (ROOT / "docs/from_trl_and_verl.md").read_text()


def first_cells(heading):
    section = PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return "\n".join(re.findall(r"^\| (.*?) \|", section, re.MULTILINE))


def sections_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [section for member in get_args(annotation) for section in sections_in(member)]


def fields_at(path):
    """A path has a field in each kind of section that it can lead through."""
    sections = [c.Experiment]
    for name in path.split("."):
        fields = [each.model_fields[name] for each in sections if name in each.model_fields]
        sections = [section for field in fields for section in sections_in(field.annotation)]
    return fields


def test_every_setting_exists_with_the_value_and_default_shown():
    pattern = r"`([a-z_.]+)(?:=([^`]+))?`(?: \(([^)]+)\))?"
    settings = re.findall(pattern, first_cells("Settings"))
    assert len(settings) > 60
    for path, value, default in settings:
        fields = fields_at(path)
        assert fields, path
        if default:
            assert all(field.default == literal_eval(default) for field in fields), path
        if value and (kinds := fields_at(f"{path}.kind")):
            assert literal_eval(value) in [kind.default for kind in kinds], path
        elif value:
            section, name = path.split(".")
            [field] = fields_at(section)
            TypeAdapter(field.annotation).validate_python({name: literal_eval(value)})


def test_every_public_name_exists():
    assert set(re.findall(r"\bc\.([A-Z]\w+)", PAGE)) <= set(c.__all__)


def test_every_metric_is_one_of_the_run_folder():
    metrics = re.findall(r"`[^`]+`", first_cells("Metrics"))
    documented = (ROOT / "docs/runs.md").read_text()
    assert metrics
    assert [name for name in metrics if name not in documented] == []

"""Writes docs/reference.md from the config's docstrings: `python docs/make_reference.py`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args, get_origin

from xdapo import config as c
from xdapo.config.base import Section
from xdapo.config.docstrings import FIELDS_HEADING, default_as_code, settable_fields
from xdapo.config.resuming import OnResume, is_section, resume_mark, union_members

FieldPath = tuple[str, ...]

INTRODUCTION = """\
# Config reference

<!-- `python docs/make_reference.py` writes this page from the docstrings in xdapo/config. -->

These are all the sections of `from xdapo import config as c`. `help(c.Sampler)` and an editor
show the same text. [Configs and the command line](config.md) says how to write a config and
override its fields.

The last column says whether a field may change [on a resume](resume.md#changed-settings):

| On a resume | Meaning |
|---|---|
| free | it may change |
| same data | it may change as long as the training data stays the same |
| accept | it alters what is learnt, so a change needs `--accept-changes` |
| accept, no replay | as accept, and steps that are only in the journal cannot then be replayed |
| fixed | it cannot change |
| by field | see the section's own table |
"""
LABELS = {
    OnResume.FREE: "free",
    OnResume.LEARNING: "accept",
    OnResume.REPLAYED: "accept, no replay",
}
# A resume checks these against the checkpoint itself, whatever their marks allow.
FIXED = {"model.lora.rank", "model.lora.alpha", "model.lora.targets", "checkpoint.start_from"}


def render() -> str:
    paths: dict[type[Section], FieldPath] = {}
    find_sections(c.Experiment, (), paths)
    contents = ", ".join(f"[{s.__name__}](#c{s.__name__.lower()})" for s in paths)
    tables = [render_section(section, path) for section, path in paths.items()]
    return "\n".join([INTRODUCTION, f"Sections: {contents}.\n", *tables])


def find_sections(
    section: type[Section], path: FieldPath, paths: dict[type[Section], FieldPath]
) -> None:
    """Adds a section and all those within it to `paths`, each with the first path that it has."""
    paths[section] = path
    for name, field in section.model_fields.items():
        for inner, inner_path in sections_in(field.annotation, (*path, name)):
            if inner not in paths:
                find_sections(inner, inner_path, paths)


def sections_in(annotation: Any, path: FieldPath) -> Iterator[tuple[type[Section], FieldPath]]:
    for member in union_members(annotation):
        if is_section(member):
            yield member, path
        elif get_origin(member) is dict:
            yield from sections_in(get_args(member)[1], (*path, "NAME"))


def render_section(section: type[Section], path: FieldPath) -> str:
    summary = (section.__doc__ or "").partition(FIELDS_HEADING)[0].strip()
    lines = [f"## `c.{section.__name__}`", "", with_links(summary), ""]
    if path:
        lines += [f"It goes in `{'.'.join(path)}`.", ""]
    lines += ["| Field | Default | Meaning | On a resume |", "|---|---|---|---|"]
    for name, field in settable_fields(section).items():
        cells = [
            f"`{name}`",
            "required" if field.is_required() else f"`{default_as_code(field)}`",
            with_links(" ".join((field.description or "").split())),
            resume_label(field.annotation, (*path, name)),
        ]
        lines.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    return "\n".join(lines) + "\n"


def resume_label(annotation: Any, path: FieldPath) -> str:
    if ".".join(path) in FIXED:
        return "fixed"
    if path[0] == "data":
        return "same data"
    marks = {resume_mark(c.Experiment, path)}
    for section, inner_path in sections_in(annotation, path):
        marks |= {resume_mark(c.Experiment, (*inner_path, name)) for name in section.model_fields}
    return LABELS[marks.pop()] if len(marks) == 1 else "by field"


def with_links(text: str) -> str:
    """Turns each mention of a page, such as docs/gpu.md#profiling, into a link."""
    return re.sub(r"docs/((\w+\.md)(#[\w-]+)?)", r"[\2](\1)", text)


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(render(), encoding="utf-8")

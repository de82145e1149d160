import pydoc
import re
import runpy

import pytest
from paths import ROOT

from xdapo import config as c
from xdapo.config.docstrings import FIELDS_HEADING, settable_fields
from xdapo.config.resuming import is_section

SECTIONS = [getattr(c, name) for name in c.__all__ if is_section(getattr(c, name))]
DOCS = ROOT / "docs"


@pytest.mark.parametrize("section", SECTIONS)
def test_every_public_class_and_field_has_a_docstring(section):
    assert section.__doc__.partition(FIELDS_HEADING)[0].strip()
    assert [name for name, field in section.model_fields.items() if not field.description] == []


@pytest.mark.parametrize("section", [c.Sampler, c.WeightedJudger, c.Experiment, c.Data])
def test_help_shows_each_field_with_its_text(section):
    shown = " ".join(pydoc.plain(pydoc.render_doc(section)).replace("\n |", " ").split())
    for name, field in settable_fields(section).items():
        assert f" {name} = " in shown or f" {name} (required)" in shown
        assert " ".join(field.description.split()) in shown


def test_a_subclass_documents_its_own_fields_too():
    class Mine(c.Sampler):
        """Mine."""

        extra: int = 3
        """One more."""

    assert Mine.__doc__.startswith("Mine.\n\nFields:\n    prompts = 8\n        The prompts")
    assert Mine.__doc__.endswith("extra = 3\n        One more.")


def test_a_subclass_with_no_source_keeps_the_inherited_text():
    names = {"c": c, "__name__": "typed_at_a_prompt"}
    exec("class Mine(c.Sampler):\n    extra: int = 3\n    'One more.'", names)
    assert names["Mine"](extra=4).extra == 4
    assert c.Sampler.model_fields["top_k"].description in names["Mine"].__doc__


def test_the_reference_is_up_to_date():
    render = runpy.run_path(str(DOCS / "make_reference.py"))["render"]
    assert (DOCS / "reference.md").read_text() == render(), "run python docs/make_reference.py"


def test_the_docs_describe_every_public_name():
    reference = (DOCS / "reference.md").read_text()
    assert [s for s in SECTIONS if f"## `c.{s.__name__}`" not in reference] == []
    docs = "".join(path.read_text() for path in DOCS.glob("*.md"))
    assert [name for name in c.__all__ if f"c.{name}" not in docs] == []


def test_the_headings_that_docstrings_point_to_exist():
    links = set(re.findall(r"\((\w+\.md)#([\w-]+)\)", (DOCS / "reference.md").read_text()))
    assert links
    for page, anchor in links:
        headings = re.findall(r"^#+ (.*)", (DOCS / page).read_text().lower(), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], page

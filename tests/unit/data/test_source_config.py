"""How a config and its overrides name sources."""

import json
from pathlib import Path

import pytest

from xdapo import config as c
from xdapo.config.loading import load_experiment
from xdapo.errors import InputError

pytestmark = pytest.mark.usefixtures("project")


def data(*overrides):
    return load_experiment(Path("tiny.py"), overrides).data


def test_overrides_name_sources_and_their_fields():
    assert data().train == "data.jsonl"
    assert [data(f"data.train={p}").train for p in ("007", "[ab].csv")] == ["007", "[ab].csv"]
    assert data("data.train.split=2024").train == c.Source("data.jsonl", split="2024")
    assert data("data.eval.split=test", "data.eval=a").eval == c.Source("a", split="test")
    listed = 'data.train=["a", {"path": "b", "weight": 3}]'
    assert data(listed, "data.train.0.weight=1").train == (
        c.Source("a", weight=1),
        c.Source("b", weight=3),
    )
    for overrides, cause in [
        ([listed], "data.train: give a weight to every source, or to none"),
        ([listed, "data.train.weight=1"], "the source's number, 0 to 1"),
        (["data.train.wieght=1"], "did you mean 'weight'"),
        (["data.train.weight=0"], "^data.train.weight: Input should be greater than 0, not 0$"),
        (["data.train=[]"], "is empty"),
        (["data.train=[3]"], "a source is a path or a c.Source, not 3"),
        (["data.eval.split=test"], "no such source is set"),
        (["data.eval=a", "data.eval.weight=2"], "a weight has no effect here"),
    ]:
        with pytest.raises(InputError, match=cause):
            data(*overrides)


def test_a_source_takes_from_data_only_what_it_leaves_unset():
    own = c.Source(Path("b"), answer_column="y", require_answer=True)
    config = c.Data(train=[Path("a"), own], answer_column="x", require_answer=False)
    assert config.sources("train") == [c.Source("a", answer_column="x", require_answer=False), own]
    assert c.Data(**json.loads(json.dumps(config.model_dump()))) == config

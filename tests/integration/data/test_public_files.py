"""Published data sets, in the folder that XDAPO_TEST_DATA names."""

import os
from pathlib import Path

import pytest

from xdapo import config as c
from xdapo.data.problems import read_problems, read_source

needs_public_data = pytest.mark.skipif(
    "XDAPO_TEST_DATA" not in os.environ, reason="XDAPO_TEST_DATA is not set"
)


@needs_public_data
@pytest.mark.parametrize(
    ("name", "rows", "distinct", "conflicts"),
    [
        ("dapo_math_17k.parquet", 17917, 17398, 7),
        ("xtuner_gsm8k_val.jsonl", 100, 100, 0),
        ("gsm8k_train_2000.jsonl", 2000, 2000, 0),
        ("gsm8k_test.jsonl", 1319, 1319, 0),
        ("math500.jsonl", 500, 500, 0),
        ("aime24.jsonl", 30, 30, 0),
        ("amc23.jsonl", 40, 40, 0),
    ],
)
def test_public_files_load_whole_with_no_options(name, rows, distinct, conflicts):
    source = c.Source(Path(os.environ["XDAPO_TEST_DATA"]) / name)
    loaded = read_source(source, c.Data(), held_out=False)
    counts = loaded.counts
    assert (counts.rows, counts.distinct, counts.conflicts) == (rows, distinct, conflicts)
    assert len(loaded.problems) == distinct - conflicts


@needs_public_data
def test_maths_boxed_solutions_give_its_published_answers():
    path = str(Path(os.environ["XDAPO_TEST_DATA"]) / "math500.jsonl")
    from_boxes = read_problems(path, c.Data(answer_column="solution"))
    assert [p.answer for p in from_boxes] == [p.answer for p in read_problems(path, c.Data())]

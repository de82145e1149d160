"""The math judger with its worker processes, on whole responses."""

import asyncio
import json
import os
import threading
from pathlib import Path

import pytest
from judging import verdicts
from math_cases import RIGHT, WRONG


async def test_the_whole_last_stated_answer_is_compared():
    cases = RIGHT + WRONG
    results = await verdicts(cases)
    assert [case for case, verdict in zip(cases, results, strict=True) if verdict.correct] == RIGHT
    assert {(v.correct, v.reward) for v in results} == {(True, 1.0), (False, -1.0)}


def test_verdicts_are_the_same_from_another_thread():
    cases, results = [RIGHT[-3], WRONG[0]], []
    thread = threading.Thread(target=lambda: results.extend(asyncio.run(verdicts(cases))))
    thread.start()
    thread.join()
    assert [verdict.correct for verdict in results] == [True, False]


@pytest.mark.skipif("XDAPO_TEST_DATA" not in os.environ, reason="XDAPO_TEST_DATA is not set")
@pytest.mark.parametrize(
    ("name", "most_rejected", "mislabelled"),
    # Line 54 lists the gold's five values, as line 53 does in another order, but is marked wrong.
    [
        ("judge_gsm8k", 0, []),
        ("judge_math", 2, []),
        ("judge_hard", 33, [54]),
        ("judge_field", 0, []),
    ],
)
async def test_labelled_responses_are_judged_as_labelled(name, most_rejected, mislabelled):
    lines = (Path(os.environ["XDAPO_TEST_DATA"]) / f"{name}.jsonl").read_text().splitlines()
    rows = [json.loads(line) for line in lines]
    results = await verdicts(
        [(row["gold"], row["response"], row.get("question", "?")) for row in rows]
    )
    marks = [(row["correct"], verdict.correct) for row, verdict in zip(rows, results, strict=True)]
    assert [line for line, mark in enumerate(marks, 1) if mark == (False, True)] == mislabelled
    assert marks.count((True, False)) <= most_rejected

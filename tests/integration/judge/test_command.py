"""`xdapo judge`."""

import json
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from xdapo.cli import run_command

GOOD = '{"gold": "7", "response": "Answer: 7"}'
CONFIG = """
import asyncio
from xdapo import config as c

async def judge(response, answer, turns):
    print("not a result")
    for _ in range(turns):
        await asyncio.sleep(0)
    return 1 / int(response)

experiment = c.Experiment(name="e", steps=1, judger=c.FunctionJudger(function=judge, after="|"))
"""


@pytest.fixture
def judge(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(CONFIG)

    def run(rows, *options):
        lines = [row if isinstance(row, str) else json.dumps(row) for row in rows]
        (tmp_path / "rows.jsonl").write_text("\n".join(lines))
        status = run_command(["judge", "rows.jsonl", *options])
        out, err = capsys.readouterr()
        return status, [json.loads(line) for line in out.splitlines()], " ".join(err.split())

    return run


def test_each_row_gets_a_line_and_golds_keep_their_digits(judge):
    status, lines, notices = judge(
        [
            '{"gold": 9007199254740993.0, "response": "#### 9007199254740992"}',
            '{"gold": 9007199254740993.0, "response": "#### 9007199254740993"}',
            {" Gold": 0, "RESPONSE": "Answer: 0"},
            {"gold": "025", "response": ""},
            {"gold": "{", "response": "no idea"},
        ]
    )
    assert status == 0
    assert [line["correct"] for line in lines] == [False, True, True, False, False]
    assert lines[3] == {"answer": "", "correct": False, "error": None, "reward": -1, "parts": {}}
    assert "cannot read 1 golds" in notices


def test_a_configs_judger_gets_the_columns_and_its_lines_keep_the_files_order(judge):
    responses = {"9|2": 50, "|0": 20, "4": 0, "|4": 0}
    rows = [{"gold": "7", "response": text, "turns": turns} for text, turns in responses.items()]
    status, lines, notices = judge(rows * 30, "--config", "own.py")
    assert status == 0
    assert [line["reward"] for line in lines] == [0.5, None, -1, 0.25] * 30
    assert lines[1]["correct"] is None
    assert "ZeroDivisionError" in lines[1]["error"]
    assert "not a result" in notices


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('{"gold": "7"', "JSON"),
        ({"gold": "7"}, "named response"),
        ({"gold": "7", "Gold": "8", "response": ""}, "named gold"),
        ({"gold": "7", "response": None}, "must be text"),
        ({"gold": None, "response": ""}, "the answer is empty"),
        ({"gold": " ", "response": ""}, "empty"),
    ],
)
def test_a_bad_row_stops_it_after_the_rows_before(judge, row, cause):
    status, lines, message = judge([GOOD, row, GOOD])
    assert (status, len(lines)) == (2, 1)
    assert "rows.jsonl, row 2" in message
    assert cause in message


def test_a_question_comes_from_its_column_or_else_from_the_flag(judge):
    copy = {"gold": "3/4", "response": "Answer: 51/68"}
    rows = [
        copy,
        copy | {"question": "What is left of 68 after 17, as a share?"},
        copy | {"Question": "Reduce 51/68."},
        copy | {"prompt": [{"role": "user", "content": "Reduce 51/68."}]},
        copy | {"question": 4},
    ]
    status, lines, notices = judge(rows)
    assert (status, [line["correct"] for line in lines]) == (0, [True, True, False, False, True])
    assert "1 rows were judged without their question (first: row 5" in notices
    _, lines, _ = judge(rows[:2], "--question", "Reduce 51/68.")
    assert [line["correct"] for line in lines] == [False, True]


def test_an_empty_file_and_a_column_that_the_judger_lacks_are_refused(judge):
    assert judge([])[0] == 2
    status, _, message = judge([GOOD], "--config", "own.py")
    assert status == 2
    assert "row 1" in message
    assert "'turns'" in message


def test_it_imports_no_torch_and_ends_quietly_when_its_reader_leaves(tmp_path):
    (tmp_path / "rows.jsonl").write_text(f"{GOOD}\n" * 5000 + "a bad row that is never reached")
    script = (
        "import sys; sys.modules['torch'] = None; "
        "from xdapo.cli import main; main(['judge', 'rows.jsonl'])"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        assert json.loads(process.stdout.readline())["correct"]
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_repeated_rows_of_a_parquet_file_each_get_their_line(tmp_path, capsys):
    rows = [{"gold": "7", "response": f"Answer: {n}"} for n in (7, 7, 8, 7)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    assert run_command(["judge", str(tmp_path / "rows.parquet")]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [json.loads(line)["correct"] for line in lines] == [True, True, False, True]

"""Formats, files as people save them, broken files, and the limits on a row."""

import csv
import gzip
import io
import json
import random
from datetime import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset, DatasetDict
from openpyxl import Workbook
from xopen import xopen

from xdapo import config as c
from xdapo.data import files, json_rows
from xdapo.data.problems import read_problems, read_source
from xdapo.data.rows import MAX_NESTING, MAX_ROW_SIZE
from xdapo.errors import InputError

ROWS = [
    {"question": "A café has 3, then 4; how many?", "answer": "025", "level": "1"},
    {"question": 'Say "half".\nNo\twords | please', "answer": "0.50", "level": "2"},
    {"question": "What is $\\frac{2400}{2}$?", "answer": "1,200", "level": ""},
    {"question": "None", "answer": "9007199254740993", "level": "NA"},
]
CLEAN = [(row["question"], row["answer"], {"level": row["level"]}) for row in ROWS]
HEADER = list(ROWS[0])
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(separator=",", header=("question", "answer", "level"), rows=ROWS, **dialect):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator="\n", **dialect)
    writer.writerows([header, *(row.values() for row in rows)])
    return text.getvalue()


def parquet(rows, **options):
    sink = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), sink, **options)
    return sink.getvalue()


def compressed(text, kind):
    sink = io.BytesIO()
    with xopen(sink, "wb", format=kind, threads=0) as file:
        file.write(text.encode())
    return sink.getvalue()


def workbook(**sheets):
    """A cell that is a pair has a value and a number format."""
    book, sink = Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for number, row in enumerate(rows, start=1):
            for place, given in enumerate(row, start=1):
                value, form = given if isinstance(given, tuple) else (given, "General")
                sheet.cell(number, place, value).number_format = form
    book.save(sink)
    return sink.getvalue()


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write_and_read(name, content, **source):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        problems = read_problems(c.Source(name, **source), c.Data())
        return [(p.messages[-1]["content"], p.answer, p.columns) for p in problems]

    return write_and_read


TEXTS = {
    "lines.jsonl": JSONL,
    "lines.json": JSONL,
    "lines.txt": JSONL,
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "array.json": json.dumps(ROWS),
    "array.jsonl": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"by": [{"name": "x"}], "v": 1.5, "data": ROWS, "tags": []}),
    "wrapped_twice.json": json.dumps({"meta": {}, "result": {"items": ROWS}}, indent=1),
    **{
        f"pandas_{orient}.json": pd.DataFrame(ROWS, index=[7, 10, 2, 3]).to_json(orient=orient)
        for orient in (None, "index", "split")
    },
    "pandas_table.json": pd.DataFrame(ROWS).to_json(orient="table", index=False),
    "columns.json": json.dumps(pd.DataFrame(ROWS).to_dict("list")),
    "commas.csv": table(),
    "semicolons.csv": table(";"),
    "tabs.csv": table("\t"),
    "tabs.TSV": table("\t"),
    "pipes.txt": table("|"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "names.csv": table(header=(" Question ", "ANSWER", "Level ")),
    "title.csv": "Problems, 2024\nQuestion\n,,\n\n" + table(),
    "sep_line.csv": "sep=;\n" + table(";"),
    "blank_rows.csv": table(rows=[ROWS[0], {}, dict.fromkeys("abc", " "), *ROWS[1:]]) + ",,\n",
    "joined.csv": table(rows=ROWS[:2]) + "\ufeff" + table(rows=ROWS[2:]),
    "index.csv": table(
        header=("", "question", "answer", "level", ""),
        rows=[{"i": i, **row, "end": ""} for i, row in enumerate(ROWS)],
    ),
    "padded.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
}


@pytest.mark.parametrize("name", TEXTS)
def test_a_file_reads_like_the_clean_one_however_it_was_saved(read, name):
    text = TEXTS[name]
    assert read(name, text) == CLEAN
    assert read(name, text.replace("\n", "\r\n").encode("utf-8-sig")) == CLEAN
    assert read(name, text.rstrip("\n").encode("utf-16")) == CLEAN
    assert read(f"{name}.gz", gzip.compress(text.encode("utf-16"))) == CLEAN
    assert read(name, text.encode("utf-16-be"), encoding="utf-16-be") == CLEAN


def test_parquet_reads_like_the_others(read):
    assert read("a.parquet", parquet(ROWS, row_group_size=3)) == CLEAN


@pytest.mark.parametrize("kind", ["gz", "zst", "bz2", "xz"])
def test_compression_does_not_matter_and_nor_does_its_suffix(read, kind):
    assert read(f"a.jsonl.{kind}", compressed(JSONL, kind)) == CLEAN
    assert read(f"a.TSV.{kind.upper()}", compressed(table("\t"), kind)) == CLEAN
    assert read("a.jsonl", compressed(JSONL, kind)) == CLEAN
    assert read(f"a.jsonl.{kind}", JSONL) == CLEAN  # as a browser may save it
    bomb = compressed("question,answer\n" + ("q" * 9000 + ",1\n") * 1000, kind)
    with pytest.raises(InputError, match="over 200 times its size"):
        read(f"a.csv.{kind}", bomb)


@pytest.mark.parametrize("open_writer", [pa.ipc.new_stream, pa.ipc.new_file])
def test_an_arrow_file_reads_like_the_others(read, open_writer):
    sink, content = io.BytesIO(), pa.Table.from_pylist(ROWS)
    with open_writer(sink, content.schema) as writer:
        writer.write_table(content)
    assert read("a.arrow", sink.getvalue()) == CLEAN


def test_a_folder_of_save_to_disk_gives_one_split_and_none_of_its_caches(tmp_path):
    def answers(name, held_out=False, **source):
        problems = read_problems(c.Source(tmp_path / name, **source), c.Data(), held_out=held_out)
        return [problem.answer for problem in problems]

    whole, golds = Dataset.from_list(ROWS), [row["answer"] for row in ROWS]
    whole.save_to_disk(tmp_path / "one", num_shards=2)
    Dataset.load_from_disk(tmp_path / "one").map(lambda row: {"answer": "cached"})
    assert answers("one") == answers("one/*") == golds
    parts = {"train": [0, 1], "test": [2], "algebra": [3]}
    DatasetDict({k: whole.select(v) for k, v in parts.items()}).save_to_disk(tmp_path / "all")
    assert (answers("all"), answers("all", held_out=True)) == (golds[:2], golds[2:3])
    assert answers("all", split="algebra") == answers("all/algebra") == golds[3:]
    next(tmp_path.glob("one/data-00001*")).unlink()
    with pytest.raises(InputError, match="one: not a whole Arrow"):
        answers("one")


def test_a_workbook_gives_the_sheet_that_holds_problems(read):
    rows = [[], ["Problems"], HEADER, *([*row.values(), "a note"] for row in ROWS), [None, " "]]
    assert read("a.xlsx", workbook(notes=[["Read me"]], data=rows)) == CLEAN
    both = workbook(easy=rows[:5], hard=[HEADER, *rows[5:]])
    assert read("a.xlsx", both, split="hard") == CLEAN[2:]
    with pytest.raises(InputError, match=r"several sheets.*split=easy"):
        read("a.xlsx", both)


def test_a_workbooks_cells_are_read_as_they_show(read, caplog):
    cells = [25, 25.0, 0.1 + 0.2, 1e-7, (0.07, "0%"), True, (datetime(2026, 1, 2), "d-mmm")]
    rows = [HEADER, *([f"q{n}_x000D_\n?", cell] for n, cell in enumerate(cells))]
    found = read("a.xlsx", workbook(a=rows))
    golds = ["25", "25", "0.3", "0.0000001", "7%", "True", "2026-01-02"]
    assert found == [(f"q{n}\n?", gold, {"level": ""}) for n, gold in enumerate(golds)]
    assert "a date or a time as their answer (the first at row 8)" in caplog.text


def test_a_workbook_of_notes_beside_the_data_is_left_with_a_warning(read, caplog):
    read("a.jsonl", JSONL)
    Path("notes.xlsx").write_bytes(workbook(a=[["To do"]]))
    Path("~$notes.xlsx").write_text("a lock")
    assert len(read_problems(".", c.Data())) == len(ROWS)
    assert "notes.xlsx is not read" in caplog.text


@pytest.mark.parametrize(
    "questions",
    [
        ['"Six" has how many letters?', "b"],
        ['"Never closed', "b", "c"],
        ['"Opened here', 'and closed here"', "c"],
        ['"a" or "b"?', '"c" or "d"', 'and 5"'],
    ],
)
def test_a_tsv_cell_may_open_with_a_quote(read, questions):
    expected = [(question, str(n), {}) for n, question in enumerate(questions)]
    rows = [("question", "answer"), *(row[:2] for row in expected)]
    assert read("a.tsv", "".join(f"{q}\t{a}\n" for q, a in rows)) == expected
    assert read("a.tsv", "\n".join(f"{a}\t{q}" for q, a in rows)) == expected


def test_a_float32_gold_keeps_its_digits(read):
    rows = [{"question": "q", "answer": np.float32(0.1)}]
    assert read("a.parquet", parquet(rows)) == [("q", "0.1", {})]


def limit_json_rows(monkeypatch, size):
    monkeypatch.setattr(files, "MAX_ROW_SIZE", size)
    monkeypatch.setattr(json_rows, "MAX_ROW_SIZE", size)
    monkeypatch.setattr(json_rows, "_AHEAD", size + 8)


@pytest.mark.parametrize("name", ["lines.jsonl", "array.json", "wrapped.json"])
def test_json_reads_the_same_wherever_a_piece_ends(read, name, monkeypatch):
    for size in range(110, 200):
        limit_json_rows(monkeypatch, size)
        assert read(name, TEXTS[name]) == CLEAN


def test_the_limit_is_on_a_row_and_not_on_the_array_or_object_around_it(read, monkeypatch):
    limit_json_rows(monkeypatch, 200)
    assert read("a.json", json.dumps(ROWS * 20)) == CLEAN
    assert read("a.json", json.dumps({"name": "x", "data": ROWS * 20})) == CLEAN
    assert read("a.json", pd.DataFrame(ROWS * 20).to_json()) == CLEAN
    with pytest.raises(InputError, match="row 1: larger than the limit"):
        read("a.json", json.dumps({"prompt": "x", "tests": ROWS * 20}))


@pytest.mark.parametrize("count", [1, 2])
def test_a_row_with_a_list_of_test_cases_is_not_taken_for_a_wrapper(read, count):
    rows = [{"prompt": f"p{n}", "tests": [{"input": "1", "output": "2"}]} for n in range(count)]
    found = read("a.jsonl", "\n".join(map(json.dumps, rows)), require_answer=False)
    assert found == [(row["prompt"], "", {"tests": row["tests"]}) for row in rows]


def test_of_several_lists_in_an_object_one_must_be_chosen(read):
    both = json.dumps({"train": ROWS[:3], "test": ROWS[3:]})
    assert read("a.json", both, split="test") == CLEAN[3:]
    with pytest.raises(InputError, match=r"a\.json: it holds several lists.*split=train"):
        read("a.json", both)
    with pytest.raises(InputError, match="no split dev, only train, test"):
        read("a.json", both, split="dev")


def test_one_column_of_a_tsv_may_hold_commas(read):
    assert read("a.tsv", "text\na, b\n", require_answer=False) == [("a, b", "", {})]


def test_parquet_repeats_are_counted_and_no_difference_is_missed(tmp_path):
    rng = random.Random(0)

    def row(n):
        system = [{"role": "system", "content": rng.choice("st")}] * rng.randrange(2)
        prompt = [*system, {"role": "user", "content": rng.choice("abcdefgh")}]
        gold = "2" if n > 2900 and prompt[-1]["content"] == "a" else "1"
        return {"prompt": prompt, "reward_model": {"ground_truth": gold}, "extra_info": {"n": n}}

    rows = [row(n) for n in range(3000)]
    (tmp_path / "a.parquet").write_bytes(parquet(rows, row_group_size=1700))
    (tmp_path / "a.json").write_text(json.dumps(rows))
    fast, plain = (
        read_source(c.Source(tmp_path / name), c.Data(), held_out=False)
        for name in ("a.parquet", "a.json")
    )
    assert [vars(p) | {"prompt": 0} for p in fast.problems] == [
        vars(p) | {"prompt": 0} for p in plain.problems
    ]
    assert fast.counts == plain.counts
    assert (fast.counts.rows, fast.counts.distinct, fast.counts.conflicts) == (3000, 24, 3)


GOOD = '{"question": "q", "answer": 1}'
BROKEN = [
    ("a.json", f"[{GOOD},\n{GOOD},\n]", "row 3: not valid JSON .a comma after the last item"),
    ("a.json", f"[{GOOD}\n{GOOD}]", "expected , or ] at line 2"),
    ("a.json", f"[{GOOD}", "found the end of the file"),
    ("a.jsonl", f"{GOOD}\n\n// note\n", "row 3: not valid JSON.*'// note'"),
    ("a.jsonl", '{"question": "q", "answer": 1, "answer": 2}', "row 1: the key 'answer' comes"),
    ("a.jsonl", '{"question": "q", "answer": 1, "Answer": 2}', "row 1: the columns.*disagree"),
    ("a.jsonl", '{"question": "q", "answer": 1e99999999999999999999}', "row 1: a number is too"),
    ("a.jsonl", f"{GOOD}\n".encode() * 9000 + b"\xe9", "row 9001: byte 0xe9 is not UTF-8"),
    ("a.jsonl", '{"question": "\\sqrt 4", "answer": 2}', "row 1: .*double each backslash"),
    ("a.csv", b"question,answer\n" + b"q,1\n" * 9000 + b"\xe9,1\n", "row 9002: .*encoding=cp1252"),
    ("a.csv", "question,answer\nq,1,200\n", "row 2: the header has 2 cells, but this has 3"),
    ("a.csv", 'id,question,answer\n1,"q\nq",1\nr,2\n', "row 4: the header has 3 cells"),
    ("a.csv", 'question,answer\n"q,1\nr,2\n', "row 2: a quote is misplaced or never closed"),
    ("a.csv", "question,answer\nq,\n", "row 2: the answer is empty"),
    ("a.csv", "question,answer,Answer\nq,1,2\n", "row 1: two columns are named answer"),
    ("a.csv", "question;answer\nq;0,5\n", "row 2: the answer 0,5 is ambiguous: write 0.5"),
    ("a.csv", "question,answer\nq,02-Jan\n", "row 2: a spreadsheet seems"),
    ("a.csv", "question,answer\nq,9.0072E+15\n", "row 2: a spreadsheet seems"),
    ("a.csv", "frage,art\nq,text\nr,text\n", "no header has any of the columns.*frage,art"),
    ("a.csv", "q,1\n", "no header has .*question_column.*the first line is 'q,1'"),
    ("a.csv", "question,answer\n", "holds no problems"),
    ("a.csv", "prompt,answer\n[{'role': 'user',1\n", "row 2: a value looks like JSON"),
    ("a.csv", b"PK\x03\x04", "workbook"),
    ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "only a Git LFS pointer"),
    ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-20], "not a whole compressed file"),
    ("a.parquet.gz", gzip.compress(parquet(ROWS)), "compressed twice"),
    ("a.parquet", parquet([*ROWS, {"answer": "1"}]), "row 5: no value"),
    ("a.jsonl.zst", compressed(JSONL, "zst")[:-9], "not a whole compressed file"),
    ("a.arrow", b"\xff\xff\xff\xff" + b"x" * 40, "not a whole Arrow file"),
    ("a.xls", b"\xd0\xcf\x11\xe0", "save it as a plain .xlsx"),
    ("a.xlsx", workbook(a=[["frage", "art"]]), "in the sheet a, no header has .*frage,art"),
    ("a.xlsx", workbook(a=[HEADER, ["q", "#DIV/0!", 1]]), "row 2: a spreadsheet seems"),
    ("a.xlsx", workbook(a=[HEADER, ["q", 2**53 + 1, 1]]), "row 2: a spreadsheet seems"),
]


@pytest.mark.parametrize(("name", "content", "cause"), BROKEN, ids=[case[2] for case in BROKEN])
def test_a_broken_or_ambiguous_file_is_refused_with_file_row_and_cause(read, name, content, cause):
    with pytest.raises(InputError, match=rf"^{name}\b.*{cause}"):
        read(name, content)


def test_damaged_files_are_read_or_refused_but_never_crash(read):
    rng = random.Random(0)
    samples = {name: TEXTS[name].encode() for name in ("lines.jsonl", "wrapped.json", "title.csv")}
    samples |= {"a.parquet": parquet(ROWS), "a.csv.gz": gzip.compress(table().encode(), mtime=0)}
    samples |= {"a.xlsx": workbook(a=[HEADER, ["q", 1]]), "a.json.zst": compressed(JSONL, "zst")}
    samples["pandas.json"] = TEXTS["pandas_None.json"].encode()
    refused = 0
    for name, content in [*samples.items()] * 60:
        at = rng.randrange(len(content))
        damage = bytes([rng.choice(b'"{}[],\n\\\0\xff')])
        try:
            read(name, content[:at] + damage + content[at + rng.randrange(3) :])
        except InputError as error:
            refused += str(error).startswith(name)
    assert refused > 150


def test_a_row_beyond_the_size_limit_is_refused_in_every_format(read):
    rows = [ROWS[0], {**ROWS[2], "level": "x" * (MAX_ROW_SIZE + 1)}]
    lines = "\n".join(map(json.dumps, rows))
    for name, content, row in [
        ("a.jsonl", lines, 2),
        ("a.json", json.dumps({"data": rows}), 2),
        ("a.csv", table(rows=rows), 3),
        ("b.csv", 'question,answer\n"' + ("x" * 9999 + "\n") * 1700, 2),
        ("a.parquet", parquet(rows), 2),
    ]:
        with pytest.raises(InputError, match=f"row {row}: larger than the limit of 16 MB"):
            read(name, content)


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '{"question": "'), ("a.csv", "text\n")])
def test_an_endless_row_is_refused_without_being_read_to_its_end(tmp_path, name, start):
    with (tmp_path / name).open("w") as file:
        file.write(start + "x" * (MAX_ROW_SIZE + 200_000))
        file.truncate(1 << 36)  # sparse, and more than memory holds
    with pytest.raises(InputError, match="larger than the limit"):
        read_problems(str(tmp_path / name), c.Data())


def test_nesting_is_limited_in_every_format(read):
    def row(depth):
        return f'{{"question": "q", "answer": "1", "x": {"[" * (depth - 1)}1{"]" * (depth - 1)}}}'

    assert read("a.jsonl", row(MAX_NESTING))
    assert read("a.parquet", parquet([json.loads(row(MAX_NESTING))]))
    for name, content in [
        ("a.jsonl", row(MAX_NESTING + 1)),
        ("a.json", f"[{row(100_000)}]"),
        ("a.parquet", parquet([json.loads(row(MAX_NESTING + 1))])),
        ("a.csv", table(header=["prompt"], rows=[{"": '[{"role": ' + row(40) + "}]"}])),
    ]:
        with pytest.raises(InputError, match=r"row \d: nested deeper than the limit of 32"):
            read(name, content)

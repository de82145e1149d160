"""Data that is given as a Dataset, a DataFrame or a list of dicts."""

import json
import pickle
from datetime import datetime
from fractions import Fraction
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from datasets import Dataset, DatasetDict, Features, IterableDatasetDict, Json, Value
from pydantic import ValidationError
from tiny import make_tokenizer

from xdapo import config as c
from xdapo.checkpoint.settings import Settings
from xdapo.config.overrides import apply_overrides
from xdapo.data.corpus import make_corpus, read_sources
from xdapo.data.prompts import Renderer
from xdapo.errors import InputError

TOKENIZER = make_tokenizer()
ROWS = [
    {"question": f"Secret {n}?", "answer": n, "level": n % 3 or None, "score": n / 2}
    for n in range(10)
]
CHATS = [
    {
        "prompt": [{"role": "system", "content": "s"}] * (n % 2)
        + [{"role": "user", "content": f"q{n}"}],
        "reward_model": {"ground_truth": f"0{n}", "style": "rule"},
        "tests": [n, n + 1],
    }
    for n in [*range(10), *range(5)]
]
FORMS = [list, tuple, pd.DataFrame, Dataset.from_list]


def experiment(evaluator=None, **data):
    return c.Experiment(name="x", steps=1, data=c.Data(**data), evaluator=evaluator, judger=judge)


def judge(response, answer):
    return True


def corpus(evaluator=None, **data):
    config = experiment(evaluator, **data)
    loaded = read_sources(config, trains=True)
    return make_corpus(config, loaded, Renderer(config.data, TOKENIZER), lambda _: True)


def read(rows, **data):
    problems = corpus(train=rows, **data).train
    return [(p.messages[-1]["content"], p.answer, p.columns) for p in problems]


def answers(rows, **data):
    return [answer for _, answer, _ in read(rows, **data)]


def contents(made):
    problems = [(p.id, p.messages, p.answer, p.columns) for p in made.train]
    return repr(problems), made.digest, [source.counts for source in made.training]


@pytest.fixture
def jsonl(tmp_path):
    def write(rows, name="a.jsonl"):
        (tmp_path / name).write_text("\n".join(map(json.dumps, rows)))
        return tmp_path / name

    return write


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("rows", [ROWS, CHATS], ids=["questions", "chats"])
def test_rows_in_memory_give_what_a_file_of_them_gives(form, rows, jsonl, tmp_path):
    Dataset.from_list(rows).to_parquet(parquet := tmp_path / "a.parquet")
    expected = contents(corpus(train=jsonl(rows)))
    assert contents(corpus(train=form(rows))) == expected == contents(corpus(train=parquet))
    assert contents(corpus(train=pd.read_parquet(parquet))) == expected  # lists come as arrays


@pytest.mark.parametrize(
    "change",
    [
        lambda d: d.select([7, 2, 12, 3]),
        lambda d: d.select(range(3, 14)),
        lambda d: d.shuffle(seed=0).filter(lambda row: row["tests"][0] % 3),
        lambda d: d.with_transform(lambda batch: batch | {"more": batch["tests"]}),
        lambda d: d.with_format(None, columns=["prompt", "reward_model"]),
    ],
)
def test_a_dataset_is_read_as_it_shows_its_rows(change, jsonl):
    dataset = change(Dataset.from_list(CHATS))
    assert contents(corpus(train=dataset)) == contents(corpus(train=jsonl(dataset)))


@pytest.mark.parametrize("kind", ["numpy", "torch", "pandas", "arrow"])
def test_a_datasets_format_does_not_matter_and_is_left_alone(kind):
    dataset = Dataset.from_list(ROWS).with_format(kind)
    assert contents(corpus(train=dataset)) == contents(corpus(train=ROWS))
    assert dataset.format["type"] == kind


def test_repeats_and_conflicts_are_found_across_a_datasets_batches():
    rows = [*CHATS * 150, CHATS[3] | {"reward_model": {"ground_truth": "9", "style": "rule"}}]
    made = corpus(train=Dataset.from_list(rows))
    assert contents(made) == contents(corpus(train=rows))
    assert made.training[0].counts.conflicts == 1


def test_a_datasets_json_column_is_decoded():
    rows = [{"question": "a", "answer": "1", "info": {"x": 1}}]
    features = Features(question=Value("string"), answer=Value("string"), info=Json())
    assert read(Dataset.from_list(rows, features=features)) == read(rows)


def test_a_dataset_dict_gives_one_split():
    splits = DatasetDict(train=Dataset.from_list(ROWS[:6]), test=Dataset.from_list(ROWS[6:]))
    made = corpus(c.Evaluator(), train=splits, eval=splits)
    assert (len(made.train), len(made.held_out)) == (6, 4)
    assert read(c.Source(splits, split="test")) == read(DatasetDict(x=splits["test"]))
    with pytest.raises(InputError, match=r"no split dev; it has train \(6 rows\), test"):
        read(c.Source(splits, split="dev"))
    with pytest.raises(InputError, match=r"several splits.*a \(6 rows\), b"):
        read(DatasetDict(a=splits["train"], b=splits["test"]))


def test_numpy_values_become_built_in_ones():
    row = {
        "question": np.str_("q"),
        "answer": np.float64(0.1),
        "values": (np.int64(2**60 + 1), np.bool_(True), np.float32(0.1), np.eye(1), np.array(3)),
        "day": np.datetime64("2020-01-02", "ns"),
        "file": Path("a"),
        7: {8: np.nan},
    }
    values = [2**60 + 1, True, 0.1, [[1.0]], 3]
    columns = {"values": values, "day": datetime(2020, 1, 2), "file": "a", "7": {"8": None}}
    assert repr(read([row])) == repr([("q", "0.1", columns)])


def test_a_float32_gold_keeps_its_digits():
    frame = pd.DataFrame({"question": ["q"], "answer": np.array([0.1], np.float32)})
    assert answers(frame) == answers(Dataset.from_pandas(frame)) == ["0.1"]


@pytest.mark.parametrize("convert", [lambda f: f, pd.DataFrame.convert_dtypes])
def test_missing_cells_are_missing_values(convert):
    rows = [
        {"instruction": "a", "input": "b", "output": 1, "day": datetime(2020, 1, 2), "n": 1},
        {"instruction": "c"},
    ]
    first, second = read(convert(pd.DataFrame(rows)), require_answer=False)
    assert first == read(rows, require_answer=False)[0]
    assert second == ("c", "", dict.fromkeys(["input", "output", "day", "n"]))


def test_integer_golds_that_pandas_made_floats_are_integers_again():
    frame = pd.DataFrame({"question": ["a", "b", "c"], "answer": [4, None, 0.5], "x": 1.0})
    assert answers(frame, require_answer=False) == ["4", "", "0.5"]
    assert repr(read(frame.dropna())[0]) == repr(("a", "4", {"x": 1.0}))
    frame["answer"] = [1, 2**53 + 1, None]
    with pytest.raises(InputError, match=r"row 2: .*pandas may have rounded it"):
        read(frame)


def test_a_dataframes_column_names_become_text_and_a_named_index_is_a_column():
    frame = pd.DataFrame([["q", 4, "x"]], index=[9])
    assert read(frame, question_column="0", answer_column="1") == [("q", "4", {"1": 4, "2": "x"})]
    assert read(pd.DataFrame(ROWS).set_index("question")) == read(ROWS)


def test_rows_in_memory_mix_with_files_and_take_weights_and_columns(jsonl):
    tasks = [{"task": row["question"], "answer": row["answer"]} for row in ROWS[4:]]

    def mixture(first, second):
        sources = [c.Source(first, weight=3), {"path": second, "weight": 1}]
        sources[1]["question_column"] = "task"
        return contents(corpus(train=sources))

    files = jsonl(ROWS[:4]), jsonl(tasks, "b.jsonl")
    assert mixture(ROWS[:4], pd.DataFrame(tasks)) == mixture(*files)
    pooled = [ROWS[:2], jsonl(ROWS[2:5]), Dataset.from_list(ROWS[5:])]
    assert corpus(train=pooled).digest == corpus(train=ROWS).digest


@pytest.mark.parametrize("form", FORMS)
def test_evaluation_takes_rows_too(form):
    evaluator = c.Evaluator(sets={"hard": c.EvalSet(data=form(ROWS[8:]))})
    made = corpus(evaluator, train=form(ROWS), eval=form(ROWS[:3]))
    assert {name: len(rows) for name, rows in made.eval_sets.items()} == {"default": 3, "hard": 2}
    assert len(made.train) == 5
    assert made.evaluation[1].source.name.startswith("<evaluator.sets.hard.data: ")


def test_dicts_with_only_a_sources_keys_are_sources():
    assert c.Data(train=[{"path": "a", "weight": 2}]).train == (c.Source("a", weight=2),)
    for misspelt in ({"path": "a", "wieght": 2}, {"paht": "a"}):
        with pytest.raises(ValidationError, match=r"(wieght|paht)\n  Extra inputs"):
            c.Data(train=[misspelt])
    with pytest.raises(InputError, match=r"row 1: .*path, name. If it is meant as a source"):
        read([{"path": "a.jsonl", "name": "main"}])


def test_a_row_with_a_path_column_is_a_row():
    columns = {"path": "a.jsonl", "weight": 2}
    assert read([{"question": "q", "answer": 1, **columns}]) == [("q", "1", columns)]
    assert answers([{"task": "q", "answer": 1, **columns}], question_column="task") == ["1"]


def looped():
    row = dict(ROWS[0])
    row["again"] = row
    return [row]


REFUSED = {
    "this generator is a stream": lambda: (row for row in ROWS),
    "this IterableDataset is a stream": lambda: Dataset.from_list(ROWS).to_iterable_dataset(),
    "this IterableDatasetDict is a stream": IterableDatasetDict,
    "not Series; data in memory is": lambda: pd.DataFrame(ROWS)["question"],
    "the list of sources is empty": list,
    "rows go in a list of their own": lambda: {"question": ["Secret?"], "answer": [1]},
    "a dict that stands for a source needs a path": lambda: ["a.jsonl", *ROWS],
    "row 2 of the list: each row must be a dict, not NoneType": lambda: [ROWS[0], None],
    "row 11 of the list: the column x holds .* Fraction": lambda: [*ROWS, {"x": [Fraction(1)]}],
    "row 1 of the list: two keys are the same": lambda: [ROWS[0] | {1: 1, "1": 2}],
    "row 1 of the list holds itself": looped,
    "two columns of the DataFrame are named a": lambda: pd.DataFrame(columns=["a", "a"]),
    "give a weight to every source": lambda: [c.Source(ROWS, weight=1), ROWS],
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_rows_is_refused_without_showing_them(cause):
    with pytest.raises(ValidationError, match=cause) as refusal:
        c.Data(train=REFUSED[cause]())
    assert "Secret" not in str(refusal.value)


@pytest.mark.parametrize("form", FORMS)
def test_errors_name_the_source_and_the_row(form):
    broken = form([*ROWS[:2], ROWS[2] | {"question": " "}])
    for train, cause in [
        ([ROWS, broken], r"^<data\.train\.1: \w+ of 3 rows>, row 3: the question is empty$"),
        (c.Source(form([])), r"^<data\.train: \w+ of 0 rows> holds no problems$"),
        (c.Source(broken, split="test"), "split=test has no effect"),
        (c.Source(broken, subset="main"), "subset=main has no effect"),
    ]:
        with pytest.raises(InputError, match=cause):
            read(train)


def test_nesting_is_limited_as_in_a_file():
    with pytest.raises(InputError, match="row 1: nested deeper"):
        read([ROWS[0] | {"x": json.loads("[" * 40 + "]" * 40)}])


@pytest.mark.parametrize("form", FORMS)
def test_a_config_shows_a_description_in_place_of_the_rows(form):
    evaluator = c.Evaluator(sets={"hard": c.EvalSet(data=[form(ROWS), "a.jsonl"])})
    config = experiment(evaluator, train=form(ROWS), eval=c.Source(form(ROWS)))
    for text in (repr(config), str(config.model_dump()), Settings(config, "", []).text):
        assert "Secret" not in text and text.count(" of 10 rows>") == 3
    assert json.loads(config.data.model_dump_json())["train"]["path"].endswith(" of 10 rows>")
    with pytest.raises(ValidationError) as refusal:
        config.replace(epochs=1)
    assert "Secret" not in str(refusal.value)


@pytest.mark.parametrize("form", FORMS)
def test_such_a_config_compares_pickles_and_takes_overrides(form):
    config = experiment(train=form(ROWS), eval=[form(ROWS[:2]), "a.jsonl"])
    data = config.data
    assert data.eval and data == data.replace() == pickle.loads(pickle.dumps(data))
    assert data.train == c.Source(form(ROWS)) != c.Source(form(ROWS[::-1]))
    assert hash(data.train) == hash(c.Source(form(ROWS)))

    def overridden(key, text):
        return apply_overrides(config, [(key, text)]).data

    assert overridden("steps", "2") == data
    assert overridden("data.train.weight", "2").train == c.Source(form(ROWS), weight=2)
    assert overridden("data.eval.0.data_source", "x").eval[0].data_source == "x"
    assert overridden("data.train", "a.jsonl").train == "a.jsonl"
    assert overridden("data.train.path", "007").train == c.Source("007")


def test_later_changes_to_the_rows_do_not_reach_the_config():
    rows = json.loads(json.dumps(CHATS))
    frame, dataset = pd.DataFrame(rows), Dataset.from_list(rows)
    sources, expected = [c.Source(given) for given in (rows, frame, dataset)], read(CHATS)
    rows[0]["prompt"][-1]["content"] = "changed"
    rows.pop(1)
    frame["tests"] = 0
    dataset.set_transform(lambda batch: {})
    for source in sources:
        read(source)[0][2]["tests"].clear()  # as a judger might
        assert read(source) == expected

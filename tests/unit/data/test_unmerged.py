"""`data.prompt`, `data.dedupe`, and rows that are episodes."""

import json
import sys

import pandas as pd
import pytest
from datasets import Dataset
from pydantic import ValidationError
from tiny import make_tokenizer

from xdapo import config as c
from xdapo.checkpoint.settings import Settings
from xdapo.data.corpus import make_corpus, read_sources
from xdapo.data.prompts import Renderer
from xdapo.errors import InputError

TOKENIZER = make_tokenizer()
SEEDS = [{"question": "Play.", "answer": "won", "seed": n} for n in range(200)]
GUESSES = [{"question": "Guess my number.", "answer": n} for n in range(50)]
WRITERS = {
    "a.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "a.json": pd.DataFrame.to_json,
    "b.json": lambda frame, path: frame.to_json(path, orient="table", index=False),
    "a.parquet": pd.DataFrame.to_parquet,
    "a.csv": lambda frame, path: frame.to_csv(path, sep=";"),
    "a.xlsx": pd.DataFrame.to_excel,
}


def experiment(evaluates=False, **data):
    evaluator = c.Evaluator() if evaluates or "eval" in data else None
    return c.Experiment(name="x", steps=1, data=c.Data(**data), evaluator=evaluator)


def corpus(are_episodes=False, **settings):
    config = experiment(**settings)
    if are_episodes:
        config = config.replace(agent=c.Environment(factory=object), judger=None)
    loaded = read_sources(config, trains=True)
    renderer = Renderer(config.data, TOKENIZER)
    return make_corpus(config, loaded, renderer, lambda p: are_episodes or bool(p.answer))


def ids(problems):
    return [problem.id for problem in problems]


@pytest.fixture(params=[*WRITERS, "Dataset"])
def save(request, tmp_path):
    def write(rows):
        if request.param == "Dataset":
            return Dataset.from_list(rows)
        WRITERS[request.param](pd.DataFrame(rows), tmp_path / request.param)
        return tmp_path / request.param

    return write


def test_where_most_rows_merge_or_conflict_the_settings_are_named(caplog):
    assert len(corpus(train=SEEDS).train) == 1
    assert "data.prompt" in caplog.text and "data.dedupe=false" in caplog.text
    with pytest.raises(InputError, match=r"disagree.*data\.prompt.*data\.dedupe=false"):
        corpus(train=GUESSES)


@pytest.mark.parametrize("rows", [SEEDS, GUESSES, GUESSES[:1] * 20])
def test_without_dedupe_every_row_is_a_problem_with_an_id_of_its_own(save, rows):
    found = ids(corpus(train=save(rows), dedupe=False).train)
    assert len(set(found)) == len(rows)
    assert set(found) == set(ids(corpus(train=rows[::-1], dedupe=False).train))


def test_without_dedupe_sources_and_the_held_out_slice_lose_no_row():
    made = corpus(train=[c.Source(SEEDS), c.Source(SEEDS)], dedupe=False, evaluates=True)
    assert (len(set(ids(made.train))), len(made.held_out)) == (320, 80)


def test_without_dedupe_what_is_evaluated_is_still_not_trained_on():
    rows = [{"question": f"q{n}", "answer": n} for n in range(20)]
    made = corpus(train=rows * 3, dedupe=False, evaluates=True)
    assert (len(made.train), len(made.held_out)) == (48, 12)
    assert not {p.question for p in made.train} & {p.question for p in made.held_out}
    evaluated = [rows[0] | {"year": 2024}, SEEDS[0], SEEDS[0] | {"seed": -1}]
    made = corpus(train=rows + SEEDS + SEEDS[:1], eval=evaluated, dedupe=False)
    assert (made.training[0].counts.overlap, len(made.train)) == (3, 218)


def test_a_prompt_function_gives_the_question_from_any_columns(save):
    rows = [{"x": n, "y": 2, "answer": n + 2} for n in range(5)]
    made = corpus(train=save(rows), prompt=lambda row: f"{row.pop('x')}+{row['y']}?")
    assert [(p.question, p.answer) for p in made.train] == [
        (f"{n}+2?", str(n + 2)) for n in range(5)
    ]
    assert list(made.train[0].columns) == ["x", "y"]


def test_a_prompt_function_may_give_messages_and_a_source_may_have_its_own():
    chat = [{"role": "system", "content": "s"}, {"role": "user", "content": "q"}]
    rows = [{"prompt": "p", "task": "t", "answer": 1}]
    own = [c.Source(rows, question_column="task"), c.Source(rows, prompt=lambda row: row["prompt"])]
    made = corpus(train=[c.Source(rows), *own], prompt=lambda row: chat, template="{problem}!")
    assert [problem.question for problem in made.train] == ["q!", "t!", "p!"]
    assert made.train[0].messages[0] == chat[0]
    assert corpus(train=[{"prompt": "p"}], are_episodes=True).train[0].question == "p"


def test_a_failing_prompt_function_is_told_with_its_line_and_the_row():
    def ask(row):
        return f"{1 / (row['answer'] - 2)}"

    where = f"{__file__}, line {ask.__code__.co_firstlineno + 1}"
    for prompt, cause in [
        (ask, rf"row 3: data\.prompt failed with ZeroDivisionError.*{where}"),
        (lambda row: row["typo"], "row 1: .*KeyError: 'typo'.*the row has question, answer"),
        (lambda row: sys.exit(0), "row 1: .*SystemExit"),
        (lambda row: None, "row 1: data.prompt must return text or messages, not None"),
    ]:
        with pytest.raises(InputError, match=cause):
            corpus(train=GUESSES, prompt=prompt)


def test_a_prompt_that_cannot_work_is_refused_in_the_config():
    async def ask(row): ...

    for fields in ({"prompt": "{task}"}, {"prompt": ask}, {"prompt": repr, "question_column": "a"}):
        with pytest.raises(ValidationError, match="question_column"):
            c.Data(**fields)


def test_a_changed_prompt_function_must_be_accepted_on_a_resume():
    def settings(prefix):
        return Settings(experiment(prompt=lambda row: prefix + row["task"]), "digest", [])

    stored = json.loads(settings("a").text)
    assert not settings("a").changes_since(stored)
    [change] = settings("b").changes_since(stored)
    assert (change.field, change.alters_learning) == ("data.prompt", True)


def test_episodes_need_no_question_or_answer_and_are_never_merged(save):
    rows = [{"level": f"L{n % 2}", "context": "c"} for n in range(10)]
    made = corpus(train=save(rows), are_episodes=True, max_prompt_tokens=1)
    found = [(p.messages, len(p.prompt), p.answer, p.columns) for p in made.train]
    assert found == [([], 0, "", row) for row in rows]
    assert ids(made.train) == ids(corpus(train=rows, are_episodes=True).train)
    assert len(set(ids(made.train))) == 10


def test_an_episode_with_a_question_is_read_as_usual(caplog):
    asked = {"question": "Answer: ?", "choices": ["3", "4"], "answer": 1}
    rows = [asked, {"input": [3, 5]}, asked | {"question": "long" * 99}, asked]
    made = corpus(train=rows, are_episodes=True, system="s", max_prompt_tokens=64)
    assert [(len(p.messages), bool(len(p.prompt))) for p in made.train] == [
        (2, True),
        (1, False),
        (2, True),
    ]
    assert made.train[1].columns == {"input": [3, 5]}
    assert "choices" not in caplog.text


def test_episodes_that_are_all_alike_can_be_evaluated(tmp_path):
    made = corpus(train=[{"level": 1}] * 20, are_episodes=True, evaluates=True)
    assert (len(made.train), len(made.held_out)) == (16, 4)
    row = {"level": 1, "items": [{"name": "key"}]}
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    assert corpus(train=tmp_path / "a.jsonl", are_episodes=True).train[0].columns == row

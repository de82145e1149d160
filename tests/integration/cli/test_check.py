"""What start-up makes of the data, as `xdapo check` reports it."""

import csv
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from tiny import make_model

from xdapo.cli import run_command
from xdapo.config.loading import load_experiment
from xdapo.data.overlap import near_copies
from xdapo.engine.embedded.model_runner import PagedRunner
from xdapo.errors import InputError
from xdapo.memory.estimate import estimate_memory
from xdapo.model.source import ModelSource
from xdapo.orchestrator.setup import memory_inputs, prepare
from xdapo.resources import hardware

pytestmark = pytest.mark.usefixtures("project")

STORY = "Tom has 3 red pens and 4 blue pens."


@pytest.fixture(autouse=True)
def no_weights(monkeypatch):
    monkeypatch.delattr(ModelSource, "load_weights")


@pytest.fixture
def check(capsys):
    def report(*overrides):
        assert run_command(["check", "tiny.py", "--json", *overrides]) == 0
        out, err = capsys.readouterr()
        return json.loads(out), " ".join(err.split())

    return report


def write(name, pairs, columns=("question", "answer")):
    Path(name).write_text(json.dumps([dict(zip(columns, pair, strict=True)) for pair in pairs]))


def task(*overrides):
    return prepare(load_experiment(Path("tiny.py"), overrides))[1]


def memory(*overrides):
    spec, _ = prepare(load_experiment(Path("tiny.py"), overrides))
    return estimate_memory(spec.experiment, memory_inputs(spec))


def test_every_row_of_every_source_is_accounted_for(check, capsys):
    dropped = [("twice", 1), ("twice", 2), ("x" * 99, 1), ("word", "x"), ("exam", 1), ("row", 1)]
    write("a.json", [("fine", 1), ("fine", 1), ("both", 1), (f"{STORY} Sum?", 7), *dropped])
    write("b.json", [("both", 1), ("row", 2), ("twice", 1), ("own", 1)], ("Problem", "answer"))
    write("e.json", [("exam", 1), (STORY, 7), ("x" * 99, 1)])
    settings = ['data.train=["a.json", "b.json"]', "data.eval=e.json", "judger=math"]
    settings += ["judger.extract=last_number"]
    report, notices = check(*settings)
    expected = {
        "use": ["train", "train", "eval"],
        "question_columns": [["question"], ["Problem"], ["question"]],
        "rows": [10, 4, 3],
        "distinct": [8, 4, 3],
        "conflicts": [2, 2, 0],
        "in_earlier_source": [0, 1, 0],
        "too_long": [1, 0, 1],
        "unreadable_golds": [1, 0, 0],
        "overlap": [1, 0, 0],
        "problems": [3, 1, 2],
        "near_overlap": [1, 0, 1],
        "no_answer_format": [0, 0, 0],
        "share": [0.75, 0.25, None],
    }
    assert {key: [source.get(key) for source in report["sources"]] for key in expected} == expected
    assert (report["train_problems"], report["eval_problems"]) == (4, 2)
    assert "1 evaluation problems are also trained on, in other wrapping" in notices

    assert run_command(["check", "tiny.py", *settings]) == 0
    text = capsys.readouterr().out
    assert "train_problems: 4\n" in text and "memory per device, an estimate" in text
    assert "conflicting answers: 2\n" in text.partition("train: b.json")[2]


def test_near_copies_are_found_both_ways_but_not_by_a_shared_instruction():
    ask = "Think step by step and put the final answer after the hashes."
    ours = {"wraps": f"{ask} {STORY.upper()}", "bare": "What is 1 + 2 + 3 + 4?", "no": f"{ask} Hi"}
    theirs = {"bare": STORY, "wraps": f"What is 1+2+3+4 ? {ask}", "no": f"{ask} Bye", "short": "Hi"}
    assert near_copies(ours, theirs) == ({"wraps", "bare"}, {"wraps", "bare"})


@pytest.mark.parametrize(
    ("setting", "count"),
    [
        ("data.system=Be brief.", 84),
        ("data.template=Q: {problem}\nAnswer:", 84),
        ("data.template={problem} Use \\boxed{}.", 0),
        ("data.system=End with 'Answer: x'.", 0),
        ("data.chat_template=asks.jinja", 0),
        ("judger.extract=last_number", 0),
    ],
)
def test_a_prompt_that_asks_for_no_answer_format_is_told_at_start_up(setting, count, caplog):
    Path("asks.jinja").write_text("{{ messages[-1].content }} End with ####.")
    made = task("judger=math", "data.chat_template=none", setting)
    assert len(made.corpus.ids_without_format) == count
    assert ("84 of 84 prompts ask for no answer format" in caplog.text) == bool(count)


def test_rows_without_a_gold_need_consent_and_a_judger_of_ones_own(check):
    write("data.jsonl", [(f"Write poem {n}", n) for n in range(9)], ("text", "lines"))
    with pytest.raises(InputError, match=r"row 1: no value in.*require_answer=false"):
        task()
    made = task("data.require_answer=false", "data.train.data_source=poems", "evaluator=none")
    assert (made.corpus.train[3].answer, made.corpus.train[3].columns) == (
        "",
        {"lines": 3, "data_source": "poems"},
    )
    with pytest.raises(InputError, match=r"9 of 9 answers.*needs a judger of your own"):
        task("data.require_answer=false", "judger=math")


def test_the_math_judger_gets_no_alpaca_prose_for_a_gold(check):
    outputs = ["4", "So it is $\\boxed{5}$.", "Eat well and sleep enough.", "It is\nlate."]
    write(
        "data.jsonl", [(f"q{n}", text) for n, text in enumerate(outputs)], ("instruction", "output")
    )
    assert check()[0]["sources"][0]["unreadable_golds"] == 0
    report, notices = check("judger=math")
    assert report["sources"][0]["unreadable_golds"] == 2
    assert "2 of 4 answers" in notices and "or is prose" in notices


def test_weights_reach_the_sampler_and_a_weighted_source_cannot_be_empty(check):
    write("few.json", [("a", "x"), ("b", "x")])
    mix = 'data.train=[{"path": "data.jsonl", "weight": 1}, {"path": "%s", "weight": 3}]'
    sampler = task(mix % "few.json").build_sampler()
    assert sum(sampler.draw().problem.answer == "x" for _ in range(40)) == 30
    assert [source["share"] for source in check(mix % "few.json")[0]["sources"]] == [0.25, 0.75]
    with pytest.raises(InputError, match=r"\./data\.jsonl has a weight, but all its problems"):
        task(mix % "./data.jsonl")


def test_the_digest_follows_what_is_learnt_and_not_paths_or_formats():
    rows = [{"question": f"q{n}", "answer": n, "level": n % 3 or None} for n in range(12)]

    def digest(rows, *overrides):
        Path("data.jsonl").write_text(json.dumps(rows))
        return task("evaluator=none", *overrides).corpus.digest

    def mixed(*weights):
        sources = zip(("data.jsonl", "rest.parquet"), weights, strict=True)
        listed = json.dumps([{"path": path, "weight": weight} for path, weight in sources])
        return digest(rows[:5], f"data.train={listed}")

    pq.write_table(pa.Table.from_pylist(rows[5:]), "rest.parquet")
    with Path("all.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    assert digest(rows) == digest([], "data.train=all.csv") == mixed(None, None)
    assert mixed(1, 3) == mixed(0.1, 0.3)
    different = [
        digest(rows),
        digest(rows[::-1]),
        digest([{**rows[0], "answer": 9}, *rows[1:]]),
        digest([{**rows[0], "level": 9}, *rows[1:]]),
        digest(rows, "data.system=Hi"),
        mixed(1, 3),
        mixed(1, 2),
    ]
    assert len(set(different)) == len(different)


def test_the_memory_estimate_agrees_with_a_real_model_and_cache():
    made, model = task(), make_model(tie_word_embeddings=False)
    estimate = memory()
    assert estimate.parameters == sum(parameter.numel() for parameter in model.parameters())
    assert estimate.training["weights_and_optimizer"] == 16 * estimate.parameters
    cache = PagedRunner(model, 256, made.max_length, 0.5, page_size=1).cache.tensor
    assert estimate.full_cache == cache[:, :, 1:].nbytes  # all but the null page


def test_the_memory_estimate_follows_the_placement(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "never-contacted")
    monkeypatch.setattr(hardware, "find_spec", lambda name: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)

    def estimate(*overrides):
        cluster = ("resources.device=cuda", "resources.workers_per_node=4")
        return memory(*cluster, *overrides)

    assert estimate().generating["trainer_at_rest"] == estimate().parameters  # no moments
    plain = estimate("trainer.offload_optimizer=false")
    count = plain.parameters
    assert plain.available is None
    assert (plain.training["weights_and_optimizer"], plain.generating["trainer_at_rest"]) == (
        16 * count / 4,
        12 * count / 4,
    )
    assert plain.training["engine_weights"] == 2 * count
    other = estimate("engine=vllm", "engine.tensor_parallel=2", "trainer.sequence_parallel=2")
    assert "engine_weights" not in other.training
    assert other.generating["engine_weights"] == count
    assert other.training["activations"] == plain.training["activations"] / 2
    apart = estimate("schedule=disaggregated", "trainer.offload=true")
    assert apart.training["weights_and_optimizer"] == 0
    assert "trainer_at_rest" not in apart.generating
    assert "packed_weights" not in plain.generating
    assert memory().generating["packed_weights"] == 4 * count


def test_a_model_that_cannot_fit_is_warned_of(check):
    assert "by estimate" not in check()[1]
    report, notices = check("model.config_overrides.vocab_size=1000000000000")
    assert report["memory_estimate"]["training_gb"] > 1e6
    assert "by estimate the run needs" in notices

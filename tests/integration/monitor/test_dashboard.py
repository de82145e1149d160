"""The dashboard's server and its answers. test_browser.py has the page."""

import http.client
import itertools
import json
import os
import shutil
import socket
import subprocess
import threading
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from made_up_runs import sample, write
from project import CONFIG, lines, train
from tiny import EOS, ids, make_group

from xdapo.cli import run_command
from xdapo.config.loading import load_experiment
from xdapo.monitor.dashboard import page, samples
from xdapo.monitor.dashboard.grid import grid
from xdapo.monitor.dashboard.overview import curves, states
from xdapo.monitor.dashboard.reader import RunReader
from xdapo.monitor.dashboard.search import index_of
from xdapo.monitor.dashboard.server import Dashboard
from xdapo.monitor.dashboard.settings import describe
from xdapo.monitor.dashboard.snapshot import snapshot
from xdapo.orchestrator.setup import prepare
from xdapo.types import FinishReason, Generation, Rollout


def make_run(folder, rewards, **experiment):
    rows = [{"step": n, "rollout/reward": r, "time/step_s": 10} for n, r in enumerate(rewards, 1)]
    write(folder / "metrics.jsonl", rows)
    write(folder / "config.json", [{"experiment": {"name": folder.name, **experiment}}])
    return RunReader(folder)


@pytest.fixture
def get(tmp_path):
    with Dashboard([RunReader(tmp_path / "runs/tiny")], 0) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

        def get(address, **headers):
            with closing(http.client.HTTPConnection(*server.server_address)) as connection:
                connection.request("GET", address, headers=headers)
                response = connection.getresponse()
                return response.status, response.read()

        assert server.server_address[0] == "127.0.0.1"
        yield get
        server.shutdown()


def test_the_server_gives_out_the_reports_and_nothing_else(get, tmp_path):
    run = make_run(tmp_path / "runs/tiny", [1], engine={"args": {"hf_token": "private"}}).path
    write(run / "samples/step-000001.jsonl", [{"response": "public"}])
    for path in (tmp_path / "outside.jsonl", run / "logs/rank.log", run / "checkpoints/state"):
        write(path, [{"response": "private", "problem": "private"}])
    (run / "samples/step-000002.jsonl").symlink_to(tmp_path / "outside.jsonl")
    (run / "samples/step-000003.jsonl").symlink_to(run / "logs/rank.log")
    assert b"public" in get("/api/sample/0/step-000001/0")[1]
    for address in (
        *("/config.json", "/logs/rank.log", "/../outside.jsonl", "/api/samples/0/../logs/rank.log"),
        *("/api/samples/0/%2e%2e/outside", "/api/samples/1/step-000001", "/api/x/0", "//"),
        *("/api/sample/0/step-000002/0", "/api/sample/0/step-000003/0"),
        "/api/sample/0/step-000001/1",
    ):
        assert get(address)[0] == (200 if address == "//" else 404), address
    assert get("/api/search/0/step-000002?text=private") == (200, b"[]")
    for address in (
        "states",
        "curves",
        "settings/0",
        "samples/0/step-000002",
        "samples/0/step-000003",
    ):
        assert b"private" not in get(f"/api/{address}")[1]
    assert get("/api/states", Host="other.example")[0] == 403
    assert get("/api/states", Host="localhost:9000")[0] == 200


@pytest.mark.parametrize(
    "content", [b"", b'{"step": 1, "time/st', b'{"step": 1}\n[1]\n\xff\n{"step": "x"}\n{"ste']
)
def test_a_folder_opens_whatever_state_its_files_are_in(get, tmp_path, content):
    addresses = ["states", "curves", "files/0", "grid/0", "samples/0/eval-000000"]
    addresses += ["settings/0", "grid/0/eval-000000", "search/0/eval-000000?text=%ff%00"]
    assert {get(f"/api/{address}")[0] for address in addresses} == {200}
    (run := tmp_path / "runs/tiny/samples").mkdir(parents=True)
    for name in ("../metrics.jsonl", "../config.json", "../status.json", "eval-000000.jsonl"):
        (run / name).write_bytes(content)
    assert {get(f"/api/{address}")[0] for address in addresses} == {200}
    assert snapshot(RunReader(run.parent))


def test_seeds_become_a_mean_and_a_range_and_other_differences_are_listed(tmp_path):
    readers = [
        make_run(tmp_path / "a", [0, 2], seed=1, trainer={"lr": 1}),
        make_run(tmp_path / "b", [9], seed=1, trainer={"lr": 2}),
        make_run(tmp_path / "c", [1, 4, 5], seed=2, trainer={"lr": 1}),
    ]
    answer = curves(readers)
    seeds, other = answer["lines"]
    assert (seeds["runs"], seeds["wall"], other["runs"]) == ([0, 2], [10, 20], [1])
    assert seeds["series"]["rollout/reward"] == {"y": [0.5, 3], "low": [0, 2], "high": [1, 4]}
    assert [row["field"] for row in answer["differences"]] == ["seed", "trainer.lr"]


def test_the_mean_of_seeds_is_of_those_with_a_value_and_one_that_is_ahead_goes_on_alone(tmp_path):
    readers = [make_run(tmp_path / str(seed), [], seed=seed) for seed in range(3)]
    for reader, steps, step_s, score in zip(readers, (3, 5), (20, 10), (0.6, 0.2), strict=False):
        rows = [{"step": n, "time/wall_s": n * step_s, "eval/reward": score} for n in range(steps)]
        rows[-1]["eval/reward"] = None  # not evaluated yet
        write(reader.path / "metrics.jsonl", rows)
    [line] = curves(readers)["lines"]
    assert (line["step"], line["wall"]) == ([0, 1, 2], [0, 15, 30])
    assert line["evaluations"]["series"]["eval/reward"]["y"] == [0.4, 0.4, 0.2]
    [ahead] = line["ahead"]
    assert (ahead["step"], ahead["wall"]) == ([2, 3, 4], [20, 30, 40])
    assert ahead["evaluations"]["series"]["eval/reward"]["y"] == [0.2, 0.2]


@pytest.mark.parametrize(("every", "shown"), [(5, 5), (1, 4)])
def test_a_long_run_with_many_sets_has_evaluations_at_their_steps_in_a_small_page(
    tmp_path, every, shown
):
    keys = [f"eval/set{n}/figure{m}" for n in range(12) for m in range(30)]
    rows = [{"step": step} for step in range(5011)]
    for row in rows[::every]:
        row |= dict.fromkeys(keys, row["step"] % 1000 / 1000 + 0.0001)
    write(tmp_path / "metrics.jsonl", rows)
    answers = saved_answers(RunReader(tmp_path))
    evaluations = answers["curves"]["lines"][0]["evaluations"]
    assert evaluations["step"] == [*range(0, 5010, shown), 5010]
    expected = [step % 1000 / 1000 + 0.0001 for step in evaluations["step"]]
    assert evaluations["series"][keys[0]]["y"] == pytest.approx(expected)
    assert len(page.as_json(answers)) < 4e6


def test_a_judger_of_rewards_alone_gets_no_accuracy_from_a_collapse(tmp_path):
    collapse = {"step": 5, "eval/reward": -1, "eval/accuracy": 0, "eval/pass@2": 0}
    write(tmp_path / "metrics.jsonl", [{"step": 0, "eval/reward": 0.5}, collapse])
    assert states([RunReader(tmp_path)])[0]["sets"][0]["last"] == {"step": 5, "reward": -1}


@pytest.mark.parametrize("prefix", ["eval/", "eval/named/"])
@pytest.mark.parametrize(("cut_off", "scores"), [(1, [None]), (0.5, [0])])
def test_an_evaluation_that_is_all_cut_off_has_no_accuracy_if_training_has_none(
    tmp_path, prefix, cut_off, scores
):
    figures = {"reward": -1, "accuracy": 0, "pass@2": 0, "cut_off": cut_off, "mean_tokens": 9}
    rows = [
        {"step": 0, **{prefix + name: value for name, value in figures.items()}},
        {"step": 1, "rollout/reward": 0.5, "rollout/accuracy": None},
        {"step": 2, "rollout/reward": -1, "rollout/accuracy": 0},
    ]
    name = "named" if "named" in prefix else "default"
    write(tmp_path / "metrics.jsonl", rows)
    write(tmp_path / "samples/eval-000000.jsonl", [{"set": name, "correct": False}])
    saved = saved_answers(RunReader(tmp_path))
    [line], [shown] = saved["curves"]["lines"], saved["states"][0]["sets"]
    assert "rollout/accuracy" not in line["series"]
    for figure in ("accuracy", "pass@2"):
        assert (prefix + figure in line["evaluations"]["series"]) == (cut_off < 1)
        assert (figure in shown["last"]) == (cut_off < 1)
    assert saved["grid/0"]["sets"][name]["problems"][0]["scores"] == scores


@pytest.mark.parametrize("accuracies", [[0, 0], [None, 0.5, 0]])
def test_a_real_accuracy_stays_even_if_it_is_zero_or_some_steps_lack_it(tmp_path, accuracies):
    rows = [
        {"step": n, "rollout/reward": 0, "rollout/accuracy": a} for n, a in enumerate(accuracies)
    ]
    write(tmp_path / "metrics.jsonl", rows)
    [line] = curves([RunReader(tmp_path)])["lines"]
    assert line["series"]["rollout/accuracy"]["y"] == accuracies


def test_a_reward_part_is_averaged_over_the_seeds_that_have_it(tmp_path):
    readers = [make_run(tmp_path / str(seed), [], seed=seed) for seed in range(2)]
    key = "rollout/parts/a/b\nc"
    for reader, values in zip(readers, ([1, None, 4], [3, None, None]), strict=True):
        rows = [{"step": n, key: v, "rollout/parts/never": None} for n, v in enumerate(values)]
        write(reader.path / "metrics.jsonl", rows)
    curve = {"y": [2, None, 4], "low": [1, None, 4], "high": [3, None, 4]}
    assert curves(readers)["lines"][0]["parts"]["series"] == {key: curve}


def test_many_reward_parts_each_keep_a_coarser_curve(tmp_path):
    rows = [{"step": n, f"rollout/parts/{n % 500}": n} for n in range(1, 1001)]
    write(tmp_path / "metrics.jsonl", rows)
    parts = curves([RunReader(tmp_path)])["lines"][0]["parts"]
    assert (len(parts["series"]), parts["step"]) == (500, [*range(2, 1001, 2)])
    points = zip(parts["step"], parts["series"]["rollout/parts/7"]["y"], strict=True)
    assert [(step, y) for step, y in points if y] == [(8, 7), (508, 507)]


def test_a_custom_metric_is_never_taken_for_a_set(tmp_path):
    write(tmp_path / "metrics.jsonl", [{"step": 0, "eval/reward": 1, "eval/custom/mean_tokens": 9}])
    [shown] = states([RunReader(tmp_path)])[0]["sets"]
    assert shown["first"]["reward"] == 1


def test_a_launcher_that_was_killed_stops_showing_as_running(tmp_path):
    reader = make_run(tmp_path, [0, 0], steps=5)
    for age, state, left in ((5, "running", 30), (500, "silent", None)):
        write(tmp_path / "status.json", [{"state": "running", "updated": time.time() - age}])
        [shown] = states([reader])
        assert (shown["state"], shown["left_s"]) == (state, left)


@pytest.mark.parametrize(
    ("kind", "series"),
    [
        ("lost", [(1, 1, 0), (0, 1, 0), (0, 0, 1, 1, 0, 0), (1, 0, 0, 0, 0), (0.7, 0.2)]),
        ("learnt", [(0, 1, 1), (0, 1, 0, 0, 1), (None, 0.2, 0.7)]),
        ("unsolved", [(0, 0), (0, 0, 1, 0, 1, 0), (0.1, 0.5, 0.1)]),
        ("solved", [(1, 0, 1), (0.4, 0.6)]),
        ("no verdict", [(None, None), (None, 0, None)]),
    ],
)
def test_the_grid_tells_learnt_from_lost(tmp_path, kind, series):
    for place, scores in enumerate(series):
        for step, score in enumerate(scores):
            marks = [None] if score is None else [n < round(10 * score) for n in range(10)]
            rows = [{"correct": mark} for mark in marks]
            write(tmp_path / f"{place}/samples/eval-{step:06d}.jsonl", rows)
        shown = grid(RunReader(tmp_path / str(place)))["sets"]["default"]
        assert [(p["kind"], tuple(p["scores"])) for p in shown["problems"]] == [(kind, scores)]
        assert shown["counts"] == {"lost": 0, "learnt": 0, "unsolved": 0, "solved": 0, kind: 1}


def saved_answers(reader):
    return json.loads(snapshot(reader).split(b'id="saved">')[1].split(b"</script>")[0])


def test_previews_begin_where_the_problems_differ(tmp_path):
    solve, think = "Solve the following problem step by step. " * 4 + "\n\n", "思考" * 70
    previews = {
        f"{solve}Let x be 1.": "… Let x be 1.",
        f"{solve}Lena has 2.": "… Lena has 2.",
        f"{think}一": f"… {think[-20:]}一",
        f"{think}二": f"… {think[-20:]}二",
        "What is 1 + 1?": "What is 1 + 1?",
        "What is 1 + 2?": "What is 1 + 2?",
        "Alone. " * 30: ("Alone. " * 30)[:120],
    }
    rows = [{"problem_id": n, "problem": text} for n, text in enumerate(previews)]
    write(tmp_path / "samples/eval-000000.jsonl", rows * 2)
    saved = saved_answers(RunReader(tmp_path))
    listed = saved["samples/0/eval-000000"]["rows"]
    assert listed == index_of(RunReader(tmp_path), "eval-000000").listing()["rows"]
    for shown in (listed[:7], listed[7:], saved["grid/0"]["sets"]["default"]["problems"]):
        assert [row["problem"] for row in shown] == list(previews.values())
    assert saved["sample/0/eval-000000/0"]["problem"] == rows[0]["problem"]


def test_the_saved_page_keeps_to_its_size_and_begins_with_the_newest_samples(tmp_path):
    reader = make_run(tmp_path, [0] * 3)
    row = {"problem": "<" * 99, "response": "<" * 20_000}
    for step in range(60):
        write(tmp_path / f"samples/eval-{step:06d}.jsonl", [row] * (40 if step == 59 else 2))
    saved = snapshot(reader)
    assert len(saved) < 15e6 and b"sample/0/eval-000059/0" in saved


@pytest.mark.usefixtures("project")
def test_each_version_gets_its_stretch_and_a_character_that_is_cut_goes_to_the_later():
    spec, task = prepare(load_experiment(Path("tiny.py")))
    rollout = Rollout(0, 1.0)
    tokens = ids([*spec.model.tokenizer.encode("12€345"), EOS])
    for version, part in enumerate(np.split(tokens, [3, 6, 8])):
        finish = FinishReason.STOP if part[-1] == EOS else None
        rollout.extend(Generation(part, np.zeros(len(part), np.float32), version, finish))
    [row] = task.sample_formatter.rows([(make_group([rollout]), rollout, "trained")])
    assert [part["text"] for part in samples.in_full(row)["stretches"]] == ["12", "€3", "45", ""]


@pytest.mark.usefixtures("project")
def test_a_run_writes_its_page_and_its_end_and_shows_terminal_codes_as_text(capsys):
    assert train("steps=2") == 0
    [state] = states([RunReader(Path("runs/tiny"))])
    assert (state["state"], state["step"]) == ("finished", 2)
    assert state["sets"][0]["last"]["accuracy"] == lines("metrics.jsonl")[-1]["eval/accuracy"]
    assert b"sample/0/eval-000002/0" in Path("runs/tiny/dashboard.html").read_bytes()
    shutil.rmtree("runs")
    Path("tiny.py").write_text(CONFIG.replace("return response", "assert 0, '\\x1b[2J'; response"))
    assert train("judger.max_error_rate=0") == 1
    [state], printed = states([RunReader(Path("runs/tiny"))]), capsys.readouterr().err
    assert state["state"] == "failed" and "the judger failed" in state["detail"]
    assert "\\x1b[2J" in printed and "\x1b" not in printed


def test_a_folder_of_runs_is_refused_with_the_runs_in_it(tmp_path, capsys):
    make_run(tmp_path / "a", [0])
    assert run_command(["dashboard", str(tmp_path)]) == 2
    assert str(tmp_path / "a") in capsys.readouterr().err
    for path in ("a/metrics.jsonl", "arm*"):
        assert run_command(["dashboard", str(tmp_path / path)]) == 2


def test_a_launcher_whose_process_is_gone_is_silent_sooner(tmp_path):
    reader = make_run(tmp_path, [0])
    with subprocess.Popen(["true"]) as ended:
        pass
    here = socket.gethostname()
    for host, pid, age, state in (
        (here, ended.pid, 20, "silent"),
        (here, ended.pid, 5, "running"),
        (here, os.getpid(), 20, "running"),
        ("elsewhere", ended.pid, 20, "running"),
    ):
        status = {"state": "running", "updated": time.time() - age, "host": host, "pid": pid}
        write(tmp_path / "status.json", [status])
        assert states([reader])[0]["state"] == state


@pytest.mark.parametrize("write_at", range(1, 16))
def test_a_row_that_is_written_during_an_answer_is_in_the_next(tmp_path, monkeypatch, write_at):
    """The row comes at each of the moments at which the server looks at a file."""
    rows = [{"step": n, "eval/reward": n, "eval/cut_off": n} for n in range(2)]
    write(tmp_path / "metrics.jsonl", rows[:1])
    reader, looks = RunReader(tmp_path), itertools.count(1)

    def stamp(name, own=reader.stamp):
        if next(looks) == write_at:
            write(tmp_path / "metrics.jsonl", rows)
        return own(name)

    monkeypatch.setattr(reader, "stamp", stamp)
    while len(lines("metrics.jsonl", tmp_path)) < 2:
        [during] = states([reader])
    [after] = states([reader])
    assert [after] == states([RunReader(tmp_path)])
    assert after["sets"][0]["last"]["reward"] == 1 and after["warnings"]
    assert during == after or during["stamp"] != after["stamp"]


def test_seeds_with_rows_at_different_steps_keep_every_value(tmp_path):
    readers = [make_run(tmp_path / str(seed), [], seed=seed) for seed in range(2)]
    for reader, values in zip(readers, ({0: 1, 2: 3, 3: 5}, {1: 2, 3: 7}), strict=True):
        rows = [{"step": n, "rollout/reward": v, "time/wall_s": n} for n, v in values.items()]
        write(reader.path / "metrics.jsonl", rows)
    [line] = curves(readers)["lines"]
    assert line["step"] == line["wall"] == [0, 1, 2, 3]
    assert line["series"]["rollout/reward"]["y"] == [1, 2, 3, 6]


@pytest.mark.parametrize(
    "value",
    [
        {"api_key": "hush"},
        {"headers": {"Authorization": "hush", "x-api-key": "hush"}},
        {
            "env": [
                {"OPENAI_API_KEY": "hush", "GITHUB_TOKEN": "hush", "aws_secret_access_key": "hush"}
            ]
        },
        {"function": "f", "args": ["hush"], "keywords": {"token": "hush"}},
        "https://me:hush@host.example/data.jsonl",
        "https://host.example/data.jsonl?v=2&token=hush",
        "Judge(client=Client(url='https://host.example/?key=hush'), api_key='hush hush')",
        "{'password': 'hush'}",
        "Bearer hush-hush-hush",
        "sk-proj-hushhushhushhushhush",
        "hf_hushhushhushhushhushhush",
    ],
)
def test_a_secret_is_in_no_answer(tmp_path, value):
    reader = make_run(tmp_path, [0], judger={"function": value}, data={"train": value})
    assert "(hidden)" in json.dumps(describe(reader))
    assert "hush" not in json.dumps(saved_answers(reader))


def test_settings_that_only_look_like_secrets_are_shown(tmp_path):
    plain = {"eos_token": "</s>", "max_tokens": 9, "template": "Let x=3. {problem}", "to": "a@b.c"}
    shown = describe(make_run(tmp_path, [0], **plain))["settings"]
    assert shown == {key: json.dumps(value) for key, value in plain.items()}


@pytest.mark.parametrize("letter", ["x", "思", "<"])
def test_the_saved_page_holds_each_evaluated_problem_and_mostly_trained_samples(tmp_path, letter):
    reader, response = make_run(tmp_path, [0] * 2), f"start {letter * 20_000} end"
    for step in range(3):
        rows = [sample(n, set="large", response=response) for n in range(30) for _ in range(4)]
        rows += [sample(n, set="small", response=response) for n in range(3)]
        write(tmp_path / f"samples/eval-{step:06d}.jsonl", rows)
    fates = ["filtered"] * 60 + ["trained"] * 40
    rows = [sample(n, fate=f, response=response) for n, f in enumerate(fates) for _ in range(4)]
    write(tmp_path / "samples/step-000002.jsonl", rows)
    saved = saved_answers(reader)
    for step in range(3):
        held = saved[f"samples/0/eval-{step:06d}"]["rows"]
        assert len({(row["set"], row["problem_id"]) for row in held}) == 33
    held = saved["samples/0/step-000002"]["rows"]
    trained = [row["problem_id"] for row in held if row["fate"] == "trained"]
    assert len(held) >= 90 and 0.7 < len(trained) / len(held) < 0.8 and len(set(trained)) == 40
    [stretch] = saved[f"sample/0/step-000002/{held[0]['offset']}"]["stretches"]
    assert stretch["text"].startswith("start") and stretch["text"].endswith("end")


def test_a_grid_too_large_for_the_saved_page_keeps_its_ends_and_its_rare_kinds(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("xdapo.monitor.dashboard.snapshot._GRID_BYTES", 10_000)
    for step in range(6):
        rows = [sample(n, correct=n > 2 or step == 0) for n in range(500)]
        write(tmp_path / f"samples/eval-{step:06d}.jsonl", rows)
    shown = saved_answers(RunReader(tmp_path))["grid/0"]
    kinds = [problem["kind"] for problem in shown["sets"]["default"]["problems"]]
    assert shown["steps"] == [0, 5] and shown["sets"]["default"]["counts"]["solved"] == 497
    assert kinds.count("lost") == 3 and 0 < kinds.count("solved") < 100

"""The trackers, against their real libraries."""

import json
import threading
from pathlib import Path

import pytest
from project import lines, train

from xdapo.monitor import trackers

pytestmark = pytest.mark.usefixtures("project")


def expected(key):
    return {row["step"]: row[key] for row in lines("metrics.jsonl") if key in row}


@pytest.mark.reports
def test_tensorboard_reads_each_step_once_across_a_resume():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    assert train("trackers.tensorboard=true", "steps=2") == 0
    assert train("trackers.tensorboard=true", "steps=3") == 0
    events = EventAccumulator("runs/tiny/tensorboard").Reload()
    for key in ("eval/accuracy", "train/grad_norm"):
        assert [event.step for event in events.Scalars(key)] == list(expected(key))
        assert [e.value for e in events.Scalars(key)] == pytest.approx([*expected(key).values()])


@pytest.mark.reports
def test_weights_and_biases_gets_the_steps_and_a_config_without_its_secrets(monkeypatch, tmp_path):
    from wandb.proto.wandb_internal_pb2 import Record

    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    Path("chat.jinja").write_text("{{ messages[0].content }}{{ api_key[:0] }}")
    secret = ["data.chat_template=chat.jinja", "data.template_kwargs.api_key=hush"]
    assert train("trackers.wandb=tests", *secret) == 0
    [file] = Path("runs/tiny/wandb").glob("offline-run-*/*.wandb")
    records = [Record.FromString(data) for data in log_records(file.read_bytes())]
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item}
        for r in records
    ]
    for key in ("eval/accuracy", "train/grad_norm"):
        assert {row["step"]: row[key] for row in rows if key in row} == expected(key)
    assert b"max_prompt_tokens" in file.read_bytes() and b"hush" not in file.read_bytes()


def log_records(data):
    """LevelDB's log format, after a header of 7 bytes."""
    place, record = 7, b""
    while place + 7 <= len(data):
        if (left := -place % 32768) and left < 7:
            place += left
            continue
        length, kind = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
        record += data[place + 7 : place + 7 + length]
        place += 7 + length
        if kind in (1, 4):  # whole, or the last piece
            yield record
            record = b""


@pytest.mark.parametrize("fault", ["opening", "writing", "hanging"])
def test_a_failing_tracker_never_stops_training(fault, monkeypatch, capsys):
    released = threading.Event()

    class Broken:
        def __init__(self, *_):
            assert fault != "opening"

        def write(self, *_):
            assert fault == "hanging" and released.wait()

        def close(self):
            pass

    monkeypatch.setattr(trackers, "TensorBoard", Broken)
    monkeypatch.setattr(trackers, "find_spec", lambda _: True)
    monkeypatch.setattr(trackers, "_CLOSE_S", 0.5)
    assert train("trackers.tensorboard=true", "steps=2", "evaluator=none") == 0
    released.set()
    notice = "did not finish" if fault == "hanging" else "TensorBoard failed"
    assert capsys.readouterr().err.count(notice) == 1


def test_a_tracker_whose_library_is_missing_is_refused(monkeypatch, capsys):
    monkeypatch.setattr(trackers, "find_spec", lambda _: None)
    assert train("trackers.wandb=tests") == 2
    assert "xdapo[wandb]" in capsys.readouterr().err

import json
from pathlib import Path

from project import lines, train

from xdapo.cli import run_command


def test_the_data_command_takes_a_sources_settings_as_flags(tmp_path, capsys):
    path = tmp_path / "a.csv"
    path.write_bytes("Die Frage;Lösung\nWie groß?;4\n".encode("cp1252"))
    flags = ["--encoding=cp1252", "--question-column=die frage"]
    for more, answer in [("--answer-column=Lösung", "4"), ("--no-require-answer", "")]:
        assert run_command(["data", str(path), *flags, more]) == 0
        row = json.loads(capsys.readouterr().out)
        assert (row["messages"][0]["content"], row["answer"]) == ("Wie groß?", answer)
    for bad, cause in [
        ("--encoding=nope", "'nope' is no text encoding"),
        ("--split=train", "has no effect"),
        ("--subset=main", "has no effect"),
        ("--answer-column=antwort", "row 2: no value in the column antwort"),
    ]:
        assert run_command(["data", str(path), *flags, bad]) == 2
        assert cause in capsys.readouterr().err


ASKING = """
def ask(row):
    print("asking")
    call = {"type": "function", "function": {"name": "f", "arguments": {"n": 10**30}}}
    return [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": "So "},
    ]

experiment = experiment.replace(
    data=experiment.data.replace(prompt=ask, dedupe=False),
    judger=lambda response, answer: response.removeprefix("So ")[:1] in tuple("01234"),
)
"""


def test_a_run_trains_and_resumes_on_the_prompts_of_a_function(project, capsys):
    Path("tiny.py").write_text(Path("tiny.py").read_text() + ASKING)
    assert run_command(["data", "data.jsonl", "--config", "tiny.py"]) == 0
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert len({row["id"] for row in rows}) == 100
    assert {row["prompt"] for row in rows} == {"[assistant]<eos>[user]Go.<eos>[assistant]So "}
    assert (train("steps=1"), train("steps=2")) == (0, 0)
    assert {row["problem"] for row in lines("samples/step-*")} == {"Go."}
    Path("tiny.py").write_text(Path("tiny.py").read_text().replace("Go.", "Run."))
    assert train("steps=3") == 2
    assert "(data.prompt, the training data)" in capsys.readouterr().err

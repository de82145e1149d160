import json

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

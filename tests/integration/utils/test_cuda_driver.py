"""What a run says when torch counts GPUs that it cannot use."""

import pytest
from broken_driver import break_driver
from project import train

from xdapo.cli import run_command

pytestmark = pytest.mark.usefixtures("project")


def test_an_old_driver_is_named_with_the_way_out(monkeypatch, tmp_path, capsys):
    break_driver(monkeypatch, tmp_path, "550.54.15")
    assert train("resources.device=auto") == 2
    message = " ".join(capsys.readouterr().err.split())
    assert "driver (550.54.15) is too old for the CUDA 13.0" in message
    assert "580 or newer" in message and "resources.device=cpu" in message
    assert run_command(["check", "tiny.py", "resources.device=cpu"]) == 0


def test_a_driver_of_unknown_version_is_only_suspected(monkeypatch, tmp_path, capsys):
    break_driver(monkeypatch, tmp_path)
    assert train("resources.device=auto") == 2
    message = " ".join(capsys.readouterr().err.split())
    assert "is probably too old" in message and "torch.cuda.init()" in message

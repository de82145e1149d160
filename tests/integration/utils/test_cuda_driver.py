"""What a user is told when torch counts GPUs that it cannot use."""

import pytest
import torch
from project import CONFIGS, train

from xdapo.cli import run_command
from xdapo.config.loading import load_config
from xdapo.utils import cuda_driver

pytestmark = pytest.mark.usefixtures("project")


@pytest.fixture
def driver(monkeypatch, tmp_path):
    def install(version):
        line = f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {version}  Tue Mar  5 2024"
        (tmp_path / "version").write_text(line)

    monkeypatch.setattr(cuda_driver, "_VERSION_FILE", tmp_path / "version")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    return install


def test_an_old_driver_is_named_with_the_way_out(driver, capsys):
    driver("550.54.15")
    assert train("resources.device=auto") == 2
    message = " ".join(capsys.readouterr().err.split())
    assert "driver (550.54.15) is too old for the CUDA 13.0" in message
    assert "580 or newer" in message and "resources.device=cpu" in message
    assert run_command(["check", "tiny.py", "resources.device=cpu"]) == 0


def test_the_sizing_notice_blames_the_driver(driver):
    driver("550.54.15")
    size = load_config(CONFIGS / "dapo_math_async.py").size
    assert size.startswith("small size, because the NVIDIA driver (550.54.15) is too old")


def test_a_driver_of_unknown_version_is_only_suspected(driver, capsys):
    assert train("resources.device=auto") == 2
    message = " ".join(capsys.readouterr().err.split())
    assert "is probably too old" in message and "torch.cuda.init()" in message


def test_a_driver_that_is_new_enough_is_not_blamed(driver, monkeypatch):
    driver("580.65.06")
    assert "does not start, although the NVIDIA driver (580.65.06)" in cuda_driver.driver_problem()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert cuda_driver.driver_problem() is None

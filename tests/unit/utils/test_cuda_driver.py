"""Whether the driver is blamed when torch counts GPUs that it cannot use."""

import pytest
import torch
from broken_driver import break_driver
from project import CONFIGS

from xdapo.config.loading import load_experiment
from xdapo.utils import cuda_driver


@pytest.mark.usefixtures("project")
def test_the_sizing_notice_blames_the_driver(monkeypatch, tmp_path):
    break_driver(monkeypatch, tmp_path, "550.54.15")
    size = load_experiment(CONFIGS / "dapo_math_async.py")._size
    assert size.startswith("small size, because the NVIDIA driver (550.54.15) is too old")


def test_a_driver_that_is_new_enough_is_not_blamed(monkeypatch, tmp_path):
    break_driver(monkeypatch, tmp_path, "580.65.06")
    assert "does not start, although the NVIDIA driver (580.65.06)" in cuda_driver.driver_problem()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert cuda_driver.driver_problem() is None

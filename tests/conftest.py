import logging

import pytest
import torch
from tiny import save_model

from xdapo.config.loading import ENVIRONMENT

SWITCHES = [
    "SIZE",
    "WORLD_SIZE",
    "SP_SIZE",
    "LOSS_TYPE",
    "LOSS_MODE",
    "ENABLE_RETURN_ROUTED_EXPERTS",
]

torch.set_num_threads(1)  # tiny models only lose time to threads


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in [*ENVIRONMENT, *SWITCHES]:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(autouse=True)
def notices_reach_caplog(monkeypatch):
    """The command line takes the package's log for itself."""
    monkeypatch.setattr(logging.getLogger("xdapo"), "propagate", True)
    monkeypatch.setattr(logging.getLogger("xdapo"), "handlers", [])


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))

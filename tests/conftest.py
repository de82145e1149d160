import json
import logging
import os
import secrets
import signal
from importlib.util import find_spec

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before transformers imports Triton, which reads it once

from paths import TESTS
from project import CONFIG
from tiny import save_model

from xdapo.config.loading import ENVIRONMENT
from xdapo.kernels.selection import check_kernel

UNIT_TIMEOUT_S = 60
SWITCHES = [
    "SIZE",
    "RAY_ADDRESS",
    "WORLD_SIZE",
    "SP_SIZE",
    "LOSS_TYPE",
    "LOSS_MODE",
    "ENABLE_RETURN_ROUTED_EXPERTS",
]

os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex()  # one for all: Ray reads it once a process
torch.set_num_threads(1)  # tiny models only lose time to threads
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore Ctrl-C


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(TESTS / "unit"):
            item.add_marker(pytest.mark.timeout(UNIT_TIMEOUT_S))


def pytest_runtest_setup(item):
    if mark := item.get_closest_marker("gpu"):
        needed = mark.args[0] if mark.args else 1
        if torch.cuda.device_count() < needed:
            pytest.skip(f"needs {needed} CUDA devices")
    if item.get_closest_marker("kernels") and not find_spec("triton"):
        pytest.skip("needs Triton: launch/test_kernels.sh runs it")
    if item.get_closest_marker("vllm") and not find_spec("vllm"):
        pytest.skip("needs vLLM: launch/test_cluster.sh runs it")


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


@pytest.fixture
def project(tmp_path, model_dir, monkeypatch):
    rows = [{"question": f"What is {n} + 1?", "answer": n + 1} for n in range(100)]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "tiny.py").write_text(CONFIG)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MODEL_PATH", str(model_dir))
    monkeypatch.setenv("DATA_PATH", "data.jsonl")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture
def fresh_checks():
    """A kernel is checked once in a process, and a test may break one."""
    check_kernel.cache_clear()
    yield
    check_kernel.cache_clear()

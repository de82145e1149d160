"""`xdapo doctor` passes on a sound machine, and each of its checks can fail."""

import json
import subprocess
import sys
import time
from functools import partial

import pytest
import torch

from xdapo.cli import run_command
from xdapo.doctor import machine, parity, processes, speed, steps
from xdapo.engine.embedded.kv_cache import KVCache
from xdapo.errors import StallError
from xdapo.kernels.cpu import training
from xdapo.trainer.forward import Policy

CPU = torch.device("cpu")
ON_EVERY_MACHINE = {"versions", "driver", "gradient", "engine", "steps", "memory", "speed"}
FUSED = {"rms_norm", "rotary", "swiglu", "experts", "head", "paged_attention"}


@pytest.fixture
def target(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    return machine.find_target()


@pytest.fixture
def report(capsys, monkeypatch, fresh_checks):
    """Runs the command without its slowest check, and returns the status and the results."""

    def run():
        status = run_command(["doctor", "--json"])
        printed = json.loads(capsys.readouterr().out)
        assert printed["ok"] == (status == 0)
        return status, {check["name"]: check for check in printed["checks"]}

    monkeypatch.setattr(steps, "check_steps", lambda _: (True, "left out"))
    return run


def test_it_passes_and_leaves_nothing_behind(target, tmp_path, monkeypatch):
    monkeypatch.setenv("MODEL_PATH", "/no/such/model")
    monkeypatch.setenv("WORK_DIR", str(tmp_path))
    command = [sys.executable, "-c", "from xdapo.cli import main; main()", "doctor", "--json"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    printed = json.loads(result.stdout)
    assert printed.keys() == {"ok", "device", "checks"} and printed["ok"] is True
    assert printed["device"] == target.name
    assert {check["name"] for check in printed["checks"]} > ON_EVERY_MACHINE
    assert all(check.keys() == {"name", "ok", "detail"} for check in printed["checks"])
    assert all(check["ok"] is True and check["detail"] for check in printed["checks"])
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU does not use the CPU's layers")
def test_it_fails_when_a_cpu_layer_is_wrong(target, report, monkeypatch):
    fast_linear = training.fast_linear
    monkeypatch.setattr(training, "fast_linear", lambda *given: fast_linear(*given) * 1.001)
    status, checks = report()
    assert status == 1 and not checks["kernel/cpu_layers"]["ok"]
    assert checks.keys() > ON_EVERY_MACHINE and checks["versions"]["ok"]


@pytest.mark.kernels
def test_it_passes_with_the_fused_kernels_and_fails_when_one_is_wrong(report, monkeypatch):
    from xdapo.kernels.cuda import head
    from xdapo.kernels.selection import check_kernel

    status, checks = report()
    assert status == 0, checks
    assert checks.keys() > {f"kernel/{name}" for name in FUSED}

    into_gradient = head._into_gradient  # as if it forgot which block of the vocabulary it has
    monkeypatch.setattr(head, "_into_gradient", lambda x, _, *rest: into_gradient(x, 0, *rest))
    check_kernel.cache_clear()
    for name in ("check_memory", "check_speed"):  # they are slow under the interpreter
        monkeypatch.setattr(speed, name, lambda _: (True, "left out"))
    status, checks = report()
    assert status == 1
    assert [name for name in FUSED if not checks[f"kernel/{name}"]["ok"]] == ["head"]


def test_a_wrong_gradient_is_found(target, monkeypatch):
    run_heads = Policy._run_heads

    def halved(policy, hidden, *rest):
        return run_heads(policy, (hidden + hidden.detach()) / 2, *rest)

    monkeypatch.setattr(Policy, "_run_heads", halved)
    assert not parity.check_gradient(target)[0]


def test_a_cache_that_goes_wrong_past_the_probes_length_is_found(target, monkeypatch):
    write = KVCache.write

    def wrong(cache, layer, slots, key, value):
        write(cache, layer, slots, key, -value if len(slots) > 70 else value)

    monkeypatch.setattr(KVCache, "write", wrong)
    ok, detail = parity.check_engine(target)
    assert not ok and "log-prob gap" in detail


def test_an_estimate_that_is_too_low_is_found(target, monkeypatch):
    estimate = speed._Workload.estimate
    monkeypatch.setattr(speed._Workload, "estimate", lambda workload: estimate(workload) / 2)
    assert not speed.check_memory(target)[0]


def test_a_run_that_fails_is_quoted(target, monkeypatch):
    monkeypatch.setattr(steps, "_CONFIG", "raise ValueError('no luck')")
    ok, detail = steps.check_steps(target)
    assert not ok and "no luck" in detail


def test_an_old_driver_fails_its_check_and_the_rest_runs_on_the_cpu(target, report, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("xdapo.utils.cuda_driver.driver_version", lambda: "535.1")
    status, checks = report()
    assert status == 1 and [name for name, check in checks.items() if not check["ok"]] == ["driver"]
    assert "too old" in checks["driver"]["detail"]


@pytest.mark.parametrize("check", [processes.check_collectives, processes.check_weight_sync])
def test_the_checks_between_processes_pass_over_gloo(check, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    ok, detail = check([CPU, CPU])
    assert ok, detail


def test_a_process_that_hangs_is_ended(monkeypatch):
    monkeypatch.setattr(processes, "_TIMEOUT_S", 0.5)
    with pytest.raises(StallError, match="hung or died"):
        processes._in_processes(partial(time.sleep, 600))


@pytest.mark.vllm
def test_vllm_wakes_with_the_weights_that_it_is_sent(target, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    ok, detail = processes.check_vllm(target)
    assert ok, detail

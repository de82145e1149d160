"""Lists the checks of `xdapo doctor`, and runs each whatever became of the others."""

import gc
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec

import torch

from xdapo.doctor import machine, parity, processes, speed, steps
from xdapo.doctor.machine import CheckResult, Target
from xdapo.doctor.workloads import TINY_MOE, model_config
from xdapo.errors import XdapoError, format_error
from xdapo.kernels.catalog import FUSED, Shapes
from xdapo.kernels.selection import Check, check_kernel, enable_flash_attention


def run_checks(target: Target) -> Iterator[Check]:
    """Yields the result of every check that applies to this machine. No other is listed."""
    yield _run("versions", machine.check_versions)
    yield _run("driver", machine.check_driver)
    yield from _kernel_checks(target)
    yield _run("gradient", partial(parity.check_gradient, target))
    yield _run("engine", partial(parity.check_engine, target))
    yield _run("steps", partial(steps.check_steps, target))
    yield _run("memory", partial(speed.check_memory, target))
    yield _run("speed", partial(speed.check_speed, target))
    if target.device.type != "cuda":
        return
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if len(gpus) > 1:
        yield _run("nccl", partial(processes.check_collectives, gpus))
    if len(gpus) > 1 or find_spec("vllm"):
        yield _run("weight_sync", partial(processes.check_weight_sync, gpus[:2]))
    if find_spec("vllm"):
        yield _run("vllm_sleep", partial(processes.check_vllm, target))


def _kernel_checks(target: Target) -> Iterator[Check]:
    """Yields the result of each kernel that a run on the target would use."""
    shapes = Shapes.of(model_config(TINY_MOE))
    names = list(FUSED) if target.settings.kernels == "fused" else []
    if target.device.type == "cpu":
        names.append("cpu_layers")
    try:
        for name in names:
            check = check_kernel(name, shapes, target.device, target.dtype)
            yield check._replace(name=f"kernel/{name}")
        for check in enable_flash_attention(shapes, target.device, target.dtype):
            yield check._replace(name=f"kernel/{check.name}")
    except RuntimeError as error:  # the GPU is full, or is lost after a fault
        yield Check("kernels", False, format_error(error))


def _run(name: str, check: Callable[[], CheckResult]) -> Check:
    """Runs a check. An exception is its failure."""
    try:
        gc.collect()
        torch.cuda.empty_cache()  # other processes are about to use this GPU
        return Check(name, *check())
    except Exception as error:  # a report must be whole, whatever is broken
        return Check(
            name, False, str(error) if isinstance(error, XdapoError) else format_error(error)
        )

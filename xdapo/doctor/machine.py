"""Finds the device to test, and checks the installed packages and the driver."""

import os
import platform
from collections import Counter
from importlib import metadata
from typing import NamedTuple

import psutil
import torch
from packaging.requirements import Requirement

from xdapo.config import Model
from xdapo.utils.cuda_driver import driver_version, require_working_driver

CheckResult = tuple[bool, str]  # whether a check passed, and what it found

_REPORTED = ("xdapo", "torch", "triton", "transformers", "peft", "ray", "vllm", "flash-attn-3")


class Target(NamedTuple):
    """Says where the checks compute, and how. It is what a run on this machine would choose."""

    name: str
    device: torch.device
    dtype: torch.dtype
    settings: Model


def find_target() -> Target:
    """Returns the first GPU, or else the CPU, with fused kernels if Triton interprets them."""
    if torch.cuda.is_available():
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        dtype = torch.bfloat16 if has_bf16 else torch.float32
        name = torch.cuda.get_device_name(0)
        return Target(name, torch.device("cuda", 0), dtype, Model(kernels="fused"))
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1" and _version("triton")
    settings = Model(kernels="fused" if is_interpreted else "auto")
    return Target("cpu", torch.device("cpu"), torch.float32, settings)


def check_versions() -> CheckResult:
    """Checks each installed package against the range that xdapo declares for it."""
    found = [f"{name} {version}" for name in _REPORTED if (version := _version(name))]
    detail = f"{', '.join(found)}; Python {platform.python_version()} on {platform.platform()}"
    outside = []
    for needed in _requirements():
        version = _version(needed.name)
        if version and not needed.specifier.contains(version, prereleases=True):
            outside.append(f"{needed.name} {version} is outside {needed.specifier}")
    return not outside, "; ".join([*outside, detail])


def _requirements() -> list[Requirement]:
    """Returns what xdapo declares for training, or nothing if it runs without being installed."""
    if not _version("xdapo"):
        return []
    return [
        needed
        for needed in map(Requirement, metadata.requires("xdapo") or [])
        if not needed.marker or any(needed.marker.evaluate({"extra": x}) for x in ("vllm", "lora"))
    ]


def check_driver() -> CheckResult:
    """Checks that torch can use the machine's GPUs, if it has any."""
    require_working_driver()
    host = f"{torch.get_num_threads()} threads, {psutil.virtual_memory().total / 1e9:.0f} GB of RAM"
    version = driver_version()
    if not torch.cuda.is_available():
        if version and not torch.version.cuda:
            return False, f"there is an NVIDIA driver ({version}), but torch is a build for CPUs"
        return True, f"no GPU is visible; {host}"
    properties = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    cards = Counter(
        f"{card.name} (sm{card.major}{card.minor}, {card.total_memory / 1e9:.1f} GB)"
        for card in properties
    )
    listed = ", ".join(f"{count} x {card}" for card, count in cards.items())
    return True, f"{listed}; driver {version or 'unknown'}, CUDA {torch.version.cuda}; {host}"


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None

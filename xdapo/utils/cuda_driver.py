"""Explains GPUs that torch can count but cannot use, as happens under an old NVIDIA driver."""

import re
from pathlib import Path

import torch

from xdapo.errors import InputError

_VERSION_FILE = Path("/proc/driver/nvidia/version")
_OLDEST_DRIVER = {"11": 450, "12": 525, "13": 580}  # by CUDA's major version


def driver_version() -> str | None:
    """Returns the version of the NVIDIA driver, or None where Linux does not report one."""
    try:
        found = re.search(r"\b\d{3,}\.\d+(\.\d+)?\b", _VERSION_FILE.read_text())
    except OSError:
        return None
    return found[0] if found else None


def driver_problem() -> str | None:
    """Returns why torch cannot use this machine's GPUs, or None if it can or if there are none."""
    # The count comes from NVML, which works with any driver.
    if not torch.cuda.device_count() or torch.cuda.is_available():
        return None
    version, is_old = driver_version(), _is_too_old()
    driver = f"the NVIDIA driver ({version})" if version else "the NVIDIA driver"
    cuda = f"CUDA {torch.version.cuda}" if torch.version.cuda else "CUDA"
    if is_old is False:
        return f"torch's {cuda} does not start, although {driver} is new enough for it"
    verb = "is" if is_old else "is probably"
    return f"{driver} {verb} too old for the {cuda} that torch was built with"


def require_working_driver() -> None:
    """Raises an InputError that says what to do if torch sees GPUs that it cannot use."""
    if not (problem := driver_problem()):
        return
    needed, is_old = _oldest_driver(), _is_too_old()
    sentences = [f"this machine has a GPU, but {problem}"]
    if not is_old:
        sentences.append('`python -c "import torch; torch.cuda.init()"` prints the cause')
    if is_old is not False:
        update = f"Update the driver to {needed} or newer" if needed else "Update the driver"
        sentences.append(f"{update}, or install torch for the CUDA version that nvidia-smi shows")
    raise InputError(". ".join([*sentences, "resources.device=cpu runs without it"]))


def _is_too_old() -> bool | None:
    """Returns whether the driver is too old for torch, or None if either version is unknown."""
    version, needed = driver_version(), _oldest_driver()
    return int(version.partition(".")[0]) < needed if version and needed else None


def _oldest_driver() -> int | None:
    return _OLDEST_DRIVER.get(str(torch.version.cuda).partition(".")[0])

"""Checks each kernel on this device at start-up, and selects those that pass."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from xdapo.errors import format_error
from xdapo.kernels.catalog import CATALOG, RandomInputs, Shapes
from xdapo.kernels.compare import compare, worst_of
from xdapo.kernels.cpu.training import cpu_training_forwards
from xdapo.kernels.cuda.modules import fusable_modules, fused_forwards
from xdapo.kernels.forwards import Forwards
from xdapo.model import attention
from xdapo.model.backbone import largest_size
from xdapo.model.paged_attention import DecodeAttention, paged_attention

_IN_TRITON = {"head", "paged_attention"}
_NOT_FUSED = {"cpu_layers"}

# Where flash attention has failed for one model, a later one's check must not turn it on again.
flash_failed: set[tuple[str, torch.dtype]] = set()

log = logging.getLogger(__name__)


class Check(NamedTuple):
    """Holds the result of one test of this machine."""

    name: str
    ok: bool
    detail: str


@dataclass(frozen=True)
class Kernels:
    """Names the kernels that are in use. All other operations run as the model defines them."""

    names: frozenset[str] = frozenset()
    fell_back: bool = False  # whether one that was wanted is missing, which costs memory

    @property
    def fuses(self) -> bool:
        """Whether any fused kernel is in use."""
        return bool(self.names - _NOT_FUSED)

    def without_fusion(self) -> Self:
        """Returns this selection less its fused kernels."""
        return replace(self, names=self.names & _NOT_FUSED, fell_back=self.fell_back or self.fuses)

    def forwards(self, model: nn.Module) -> Forwards:
        """Returns the faster forward of each of the model's modules that has one."""
        forwards: Forwards = {}
        if "cpu_layers" in self.names:
            forwards |= cpu_training_forwards(model)
        if self.fuses:
            forwards |= fused_forwards(model, self.names)
        return forwards

    def decode_attention(self) -> DecodeAttention:
        """Returns the engine's attention over its paged cache."""
        if "paged_attention" not in self.names:
            return paged_attention
        from xdapo.kernels.cuda import paged_attention as kernel  # it needs Triton

        return kernel.paged_attention

    def head(self) -> Callable[..., tuple[Tensor, Tensor]] | None:
        """Returns the fused kernel for the trainer's chunked head, if that is in use."""
        if "head" not in self.names:
            return None
        from xdapo.kernels.cuda.head import score_in_chunks

        return score_in_chunks


def wants_fusion(mode: str, on_gpu: bool) -> bool:
    """Returns whether that value of `model.kernels` asks for the fused kernels."""
    return mode == "fused" or (mode == "auto" and on_gpu)


def select_kernels(
    model: PreTrainedModel, mode: str, device: torch.device, dtype: torch.dtype, extra: list[str]
) -> Kernels:
    """Returns the kernels that this model wants and that pass, and warns of the others.

    `mode` is the setting `model.kernels`. `extra` names what the caller runs outside the model's
    modules, such as the head.
    """
    if wants_fusion(mode, on_gpu=device.type == "cuda"):
        names = [*extra, *sorted(set(fusable_modules(model).values()))]
    elif mode == "auto":
        names = [name for name in extra if name in _NOT_FUSED]
    else:
        names = []
    if not largest_size(model.config.get_text_config(), "num_attention_heads"):
        return Kernels()  # it has no attention, and runs its own forward pass
    shapes = Shapes.of(model.config)
    checks = [check_kernel(name, shapes, device, dtype) for name in names]
    flash = enable_flash_attention(shapes, device, dtype, may_use_3=mode != "plain")
    for check in [*checks, *flash]:
        if not check.ok:
            log.warning(
                "the %s kernel failed its check, so a slower form runs in its place: %s",
                check.name,
                check.detail,
            )
    passed = frozenset(check.name for check in checks if check.ok)
    # Only the last flash check counts: version 2 in place of 3 costs no memory.
    return Kernels(passed, fell_back=not all(check.ok for check in [*checks, *flash[-1:]]))


def _run_check(name: str, shapes: Shapes, device: torch.device, dtype: torch.dtype) -> Check:
    if name in _IN_TRITON and device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        return Check(name, False, "on a CPU it needs Triton, and TRITON_INTERPRET=1")
    try:
        with torch.inference_mode(False):
            cases = CATALOG[name](shapes, RandomInputs(device, dtype))
        worst = worst_of([compare(*case, dtype) for case in cases])
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a compiler or a driver can fail in any way
        return Check(name, False, format_error(error).strip()[:1000])
    return Check(name, worst.ok, str(worst))


@cache
def check_kernel(name: str, shapes: Shapes, device: torch.device, dtype: torch.dtype) -> Check:
    """Compares one kernel of the catalog with its reference, once in a process."""
    return _run_check(name, shapes, device, dtype)


@cache
def enable_flash_attention(
    shapes: Shapes, device: torch.device, dtype: torch.dtype, may_use_3: bool = True
) -> list[Check]:
    """Turns on the newest flash attention that passes its check, and returns the checks made."""
    if device.type != "cuda" or dtype != torch.bfloat16:
        return []
    major, _ = torch.cuda.get_device_capability(device)
    if major < 8:
        return []
    checks = []
    if may_use_3 and major == 9 and find_spec("flash_attn_interface"):
        checks.append(_check_flash_attention_3(shapes, device, dtype))
    if not (checks and checks[0].ok):
        checks.append(_run_check("flash_attention", shapes, device, dtype))
    if not checks[-1].ok:
        flash_failed.add((device.type, dtype))
    attention.flash_enabled.add((device.type, dtype))
    attention.flash_enabled.difference_update(flash_failed)
    return checks


def _check_flash_attention_3(shapes: Shapes, device: torch.device, dtype: torch.dtype) -> Check:
    """Checks FlashAttention 3, and leaves it active behind torch's operators if it passes."""
    name = "flash_attention_3"
    try:
        torch.nn.attention.activate_flash_attention_impl("FA3")
    except Exception as error:  # it may be built for another torch or CUDA
        return Check(name, False, format_error(error))
    check = _run_check("flash_attention", shapes, device, dtype)
    if not check.ok:
        torch.nn.attention.restore_flash_attention_impl()
    return check._replace(name=name)

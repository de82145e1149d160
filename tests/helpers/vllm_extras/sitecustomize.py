"""Lets vLLM's CPU build import CUDA builds of Triton and torchvision, in every process."""

import os
from types import SimpleNamespace

import torch

for name in ("nms", "qnms"):
    torch.library.define(
        f"torchvision::{name}", "(Tensor boxes, Tensor scores, float limit) -> Tensor"
    )

if os.environ.get("TRITON_INTERPRET"):  # its interpreter runs kernels with numpy
    from triton.backends import backends

    backends["cpu"] = SimpleNamespace(driver=SimpleNamespace(is_active=bool), compiler=None)

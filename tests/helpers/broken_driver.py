"""Makes torch count a GPU that it cannot use."""

import torch

from xdapo.utils import cuda_driver


def break_driver(monkeypatch, folder, version=None):
    monkeypatch.setattr(cuda_driver, "_VERSION_FILE", folder / "version")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    if version:
        line = f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {version}  Tue Mar  5 2024"
        (folder / "version").write_text(line)

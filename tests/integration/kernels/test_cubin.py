"""The kernels' tests rely on tests/cubin.py to see a spill."""

from importlib import import_module

import pytest
from cubin import Variant, compile_variants

SOURCE = """
import triton
import triton.language as tl

@triton.jit
def normalize(x, BLOCK: tl.constexpr):
    values = tl.load(x + tl.arange(0, BLOCK))
    tl.store(x + tl.arange(0, BLOCK), values / tl.sum(values))
"""


@pytest.mark.kernels
def test_a_block_too_large_for_the_registers_is_seen_to_spill(tmp_path, monkeypatch):
    (tmp_path / "spilling_kernel.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    kernel = import_module("spilling_kernel").normalize
    variants = [Variant(kernel, {"x": "*fp32"}, {"BLOCK": n}, num_warps=1) for n in (128, 16384)]
    usages = compile_variants(*variants)
    assert [usage.capability for usage in usages] == [80, 90, 100] * 2
    assert [usage.spills > 0 for usage in usages] == [False] * 3 + [True] * 3
    assert all(usage.fits and usage.registers for usage in usages)

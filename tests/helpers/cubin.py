"""Compiles Triton kernels for GPUs that the machine need not have, and reads what they use.

    variant = Variant(add, {"x": "*bf16", "stride": "i32:16", "scale": "fp32"}, {"BLOCK": 128})
    assert not [usage for usage in compile_variants(variant) if usage.spills]

The compiler runs in a process of its own, since under TRITON_INTERPRET a kernel cannot be compiled.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

# The most shared memory that one block may have, in bytes, by compute capability.
SHARED_LIMITS = {80: 163 * 1024, 90: 227 * 1024, 100: 227 * 1024}


@dataclass(frozen=True)
class Variant:
    """One specialization of a kernel, which must be a top-level name of its module.

    `signature` has Triton's type for every argument that is not in `constexprs`. As in a real
    launch, pointers count as divisible by 16; so does an integer whose type is written "i32:16".
    """

    kernel: Any
    signature: dict[str, str]
    constexprs: dict[str, bool | int | float | str | None] = field(default_factory=dict)
    num_warps: int = 4
    num_stages: int = 3


@dataclass(frozen=True)
class Usage:
    """What one variant needs on one architecture. Memory is in bytes."""

    kernel: str
    constexprs: dict[str, Any]
    capability: int
    registers: int  # of a thread
    stack: int  # of a thread; spilled registers go here
    local: int  # of a thread
    shared: int  # of a block

    @property
    def spills(self) -> int:
        return self.stack + self.local

    @property
    def fits(self) -> bool:
        """Whether the architecture has the shared memory to launch it."""
        return self.shared <= SHARED_LIMITS[self.capability]


def compile_variants(*variants: Variant, capabilities=tuple(SHARED_LIMITS)) -> list[Usage]:
    """Returns the usage of each variant on each architecture, all from one process."""
    jobs = [
        {
            **vars(variant),
            "module": variant.kernel.fn.__module__,
            "kernel": variant.kernel.fn.__name__,
            "capability": capability,
        }
        for variant in variants
        for capability in capabilities
    ]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    result = subprocess.run(
        [sys.executable, __file__],
        input=json.dumps(jobs),
        env=environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return [Usage(**usage) for usage in json.loads(result.stdout.splitlines()[-1])]


def _compile(module, kernel, signature, constexprs, num_warps, num_stages, capability):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    function = getattr(import_module(module), kernel)
    types, attributes = {}, {}
    for index, name in enumerate(function.arg_names):
        kind = "constexpr" if name in constexprs else signature[name]
        types[name] = kind.removesuffix(":16")
        if kind.startswith("*") or kind.endswith(":16"):
            attributes[index,] = [["tt.divisibility", 16]]
    compiled = triton.compile(
        ASTSource(function, types, constexprs, attributes),
        target=GPUTarget("cuda", capability, 32),
        options={"num_warps": num_warps, "num_stages": num_stages},
    )
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.cubin")).write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", path]
        report = subprocess.check_output(command, text=True)
    used = {name: int(size) for name, size in re.findall(r"(REG|STACK|LOCAL):(\d+)", report)}
    return {
        "kernel": kernel,
        "constexprs": constexprs,
        "capability": capability,
        "registers": used["REG"],
        "stack": used["STACK"],
        "local": used["LOCAL"],
        "shared": compiled.metadata.shared,
    }


if __name__ == "__main__":
    print(json.dumps([_compile(**job) for job in json.load(sys.stdin)]))

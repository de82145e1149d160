#!/usr/bin/env bash
# Runs the tests of the fused GPU kernels. Arguments go to pytest.
# Without a GPU, Triton interprets its kernels and torch.compile generates C++.
set -euo pipefail
cd "$(dirname "$0")/.."
launch/setup.sh test test-kernels
exec launch/offline.sh .venv/bin/python -m pytest -m kernels "$@"

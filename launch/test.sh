#!/usr/bin/env bash
# Sets up .venv and runs the tests, but for those of the other test scripts. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
launch/setup.sh test
others="cluster or vllm or reports or kernels"
exec launch/offline.sh .venv/bin/python -m pytest -m "not ($others)" "$@"

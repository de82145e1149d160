#!/usr/bin/env bash
# Sets up .venv and runs the main job. Arguments are overrides, as in: quickstart.sh steps=3
set -euo pipefail
root="$(cd "$(dirname "$0")/.." && pwd)"
"$root/launch/setup.sh"
exec "$root/.venv/bin/python" -m xdapo.launch "$root/configs/dapo_math_async.py" "$@"

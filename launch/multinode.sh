#!/usr/bin/env bash
# Run this on every node, with the same arguments, after launch/setup.sh:
#   HEAD=HOST:PORT WORLD_SIZE=NODES NODE_RANK=0..NODES-1 launch/multinode.sh CONFIG [key=value ...]
# All need the same secret in RAY_AUTH_TOKEN or ~/.ray/auth_token.
# Node 0 must be HOST. It trains and has the run's exit status; the others end soon after it.
set -euo pipefail
: "${HEAD:?set HEAD to HOST:PORT of node 0}" "${WORLD_SIZE:?set it to the number of nodes}"
: "${NODE_RANK:?set it to 0 on the head, and to 1 and up on the others}" "${1:?name a config}"
python="${PYTHON:-$(cd "$(dirname "$0")/.." && pwd)/.venv/bin/python}"
if ! found="$(command -v "$python")"; then
    echo "multinode.sh: no Python at $python: run launch/setup.sh, or set PYTHON" >&2
    exit 2
fi
# vLLM looks for ninja on PATH. Links are not followed: they lead out of the environment.
[[ "$found" == /* ]] || found="$PWD/$found"
export PATH="${found%/*}:$PATH"
unset RAY_ADDRESS

if [ "$NODE_RANK" != 0 ]; then
    exec "$python" -m xdapo.cluster.node --at "$HEAD"
fi
XDAPO_HEAD="$HEAD" exec "$python" -m xdapo.launch "$1" "resources.nodes=$WORLD_SIZE" "${@:2}"

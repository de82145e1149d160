#!/usr/bin/env bash
# Makes .venv in the checkout and installs xdapo into it: setup.sh [EXTRA...]
# It does nothing if that is already done. PYTHON picks the interpreter.
set -euo pipefail
cd "$(dirname "$0")/.."

find_python() {
    for candidate in ${PYTHON:-python3 python3.12 python3.11 python3.13 python}; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    echo "xdapo needs Python 3.11 or newer; set PYTHON to one" >&2
    return 1
}

constraints=launch/constraints.txt
if [[ " $* " = *" vllm "* ]] || [ -e .venv/bin/vllm ]; then
    constraints=launch/constraints-vllm.txt
fi

install() {
    .venv/bin/python -m pip install --quiet --disable-pip-version-check \
        --constraint "$constraints" "$@" >&2
}

# On Linux the default torch brings several GB of CUDA libraries, of no use without a GPU.
install_cpu_torch() {
    [ "$(uname)" = Linux ] || return 0
    if nvidia-smi -L >/dev/null 2>&1 || .venv/bin/python -m pip show -q torch 2>/dev/null; then
        return 0
    fi
    # First from wherever pip is already set to look, then from PyTorch's own site.
    local wanted
    wanted="$(grep '^torch==' "$constraints")+cpu"
    install --no-deps "$wanted" 2>/dev/null ||
        install --no-deps --retries 1 --index-url https://download.pytorch.org/whl/cpu "$wanted" ||
        echo "Found no CPU build of torch, so the default one is installed." >&2
}

if ! .venv/bin/python -c 'import pip' 2>/dev/null; then
    python="$(find_python)"
    "$python" -m venv .venv
fi

state="$({ pwd; cat pyproject.toml launch/constraints*.txt; } | cksum)"
missing=""
for part in base "$@"; do
    [ "$(cat ".venv/installed-$part" 2>/dev/null)" = "$state" ] || missing=yes
done
[ -n "$missing" ] || exit 0

echo "Installing into .venv; the first time takes a few minutes." >&2
install_cpu_torch
extras="$(IFS=,; echo "$*")"
install --editable ".${extras:+[$extras]}"
for part in base "$@"; do
    echo "$state" >".venv/installed-$part"
done

#!/bin/sh
# Installs the peers, and prints the directory that contains them: $CONVD_PEERS, or one in the
# user's cache. It has venv/, with PyTorch and ONNX Runtime from PyPI, and onednn/, from
# conda-forge.
# With the argument "python", it leaves oneDNN out.
set -eu

root=$(cd "$(dirname "$0")/../.." && pwd)
peers=${CONVD_PEERS:-${XDG_CACHE_HOME:-$HOME/.cache}/convd/peers}
mkdir -p "$peers"
peers=$(cd "$peers" && pwd)

if [ "${1:-}" != python ] && [ ! -e "$peers/onednn/lib/libdnnl.so" ]; then
    if ! command -v micromamba >/dev/null; then
        echo "$0: install micromamba, or put oneDNN 3 under $peers/onednn yourself" >&2
        exit 1
    fi
    micromamba create -qy -p "$peers/onednn" -c conda-forge 'onednn=3.*=omp*' >&2
fi
"$root/tests/make-venv.sh" "$peers/venv" "$root/tests/requirements.txt" \
    "$root/tests/requirements-no-deps.txt" "$root/tests/bench/requirements.txt" >&2
echo "$peers"

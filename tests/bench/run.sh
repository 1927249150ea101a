#!/bin/sh
# Installs the peers, builds, and compares. --help lists the options.
set -eu

root=$(cd "$(dirname "$0")/../.." && pwd)
build=$(cd "$root" && realpath -m "${CONVD_BUILD_DIR:-build}")
"$root/deploy/install-packages.sh" build bench
peers=$("$root/tests/bench/install-peers.sh")
cmake -S "$root" -B "$build" -DCONVD_TESTS=ON -DCONVD_ONEDNN="$peers/onednn" >/dev/null
cmake --build "$build" -j "$(nproc)" -t engine_worker onednn_worker python_case convd pyconvd >&2
CONVD_BUILD_DIR=$build exec "$peers/venv/bin/python" "$root/tests/bench/compare.py" "$@"

#!/bin/sh
# Cross-compiles the engine for 64-bit Arm, and runs its tests under qemu-user. Arguments go to
# CMake.
set -eu
cd "$(dirname "$0")/../.."

# The test of accumulated errors takes minutes under emulation, so it runs only with --full.
excluded=accumulation_error
if [ "${1:-}" = --full ]; then
    excluded='^$'
    shift
fi

deploy/install-packages.sh build cross
cmake --preset aarch64 --log-level=WARNING "$@" >/dev/null
cmake --build build-aarch64 --parallel "$(nproc)" -- --quiet
ctest --test-dir build-aarch64 --parallel "$(nproc)" --output-on-failure --no-tests=error \
    --exclude-regex "$excluded"

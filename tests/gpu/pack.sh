#!/bin/sh
# usage: pack.sh BUNDLE_DIRECTORY [PYTHON]
# Builds convd and its GPU tests, and writes a bundle that tests and times them on a GPU host with
# no compiler and no package registry. PYTHON is an interpreter of the host's minor version
# (default: python3). $CMAKE_ARGS may hold options for CMake, such as -DCONVD_CUDA_CODE=sm_90, and
# $CONVD_BUNDLE_BUILD_DIR names the build directory (default: build-bundle).
set -eu

[ $# -ge 1 ] || {
    sed -n 's/^# usage/usage/p' "$0" >&2
    exit 2
}
python=$(command -v "${2:-python3}")
mkdir "$1"
bundle=$(realpath "$1")
cd "$(dirname "$0")/../.."
build=${CONVD_BUNDLE_BUILD_DIR:-build-bundle}
deploy/install-packages.sh build test package

# shellcheck disable=SC2086 # one word for each option
cmake -B "$build" -G Ninja --log-level=WARNING -DCONVD_TESTS=ON -DPython_EXECUTABLE="$python" \
    -DCONVD_CUDA_CODE=all ${CMAKE_ARGS:-} >/dev/null
programs="convd convctl test_random_problems test_gpu_limits bench_kernels"
plugins=$(sed -n '/^cpu/d; s/^\([a-z]*\): built.*/convd_\1/p' "$build/backends.txt")
# shellcheck disable=SC2086 # lists of words
cmake --build "$build" --parallel "$(nproc)" --target $programs $plugins pyconvd python_case -- --quiet

mkdir -p "$bundle/build/bin" "$bundle/build/lib" "$bundle/build/deps" "$bundle/source"
for program in $programs; do cp "$build/bin/$program" "$bundle/build/bin"; done
for library in $plugins python_case; do cp "$build/lib/lib$library.so" "$bundle/build/lib"; done
cp -R "$build/python" "$build/backends.txt" "$bundle/build"
ldd "$bundle"/build/bin/* "$bundle"/build/python/convd/*.so |
    awk '/=>/ && $1 !~ /^lib[cm]\.so/ { print $3 }' | sort -u | xargs cp -t "$bundle/build/deps"
# DT_RPATH, unlike DT_RUNPATH, also locates the dependencies of the bundled libraries.
# shellcheck disable=SC2016 # the loader expands $ORIGIN
patchelf --force-rpath --set-rpath '$ORIGIN/../deps:$ORIGIN/../../deps' "$bundle"/build/bin/* \
    "$bundle"/build/lib/* "$bundle"/build/python/convd/*.so
git ls-files -z --cached --others --exclude-standard tests pyproject.toml |
    xargs -0 cp --parents -t "$bundle/source"
cp tests/gpu/run-packed.sh "$bundle/run.sh"

tests/make-venv.sh "$build/venv"
# pip resolves pytest's dependencies for this machine's Python, and Python 3.10 has two more.
"$build/venv/bin/pip" download -q --disable-pip-version-check --only-binary :all: \
    --python-version "$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')" \
    --platform "manylinux2014_$(uname -m)" --platform "manylinux_2_28_$(uname -m)" \
    -d "$bundle/wheels" numpy ml_dtypes pytest exceptiongroup tomli

echo "$bundle contains $(du -sm "$bundle" | cut -f 1) MiB. Copy it to the host, and run run.sh there."

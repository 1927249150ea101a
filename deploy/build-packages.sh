#!/bin/sh
# usage: build-packages.sh [deb|wheel]...
# Builds the .deb packages, the wheel, or both, into build-packages/. Each has the GPU plug-ins
# whose toolkits are installed, with machine code for every NVIDIA generation from sm_80 on.
# $CMAKE_ARGS may contain options for CMake.
set -eu
cd "$(dirname "$0")/.."
output=build-packages
umask 022
export CMAKE_ARGS="-DCONVD_CUDA_CODE=all ${CMAKE_ARGS:-}"

build_deb() {
    # shellcheck disable=SC2086 # one word for each option
    cmake -B "$output/deb" -G Ninja --log-level=WARNING -DCMAKE_INSTALL_PREFIX=/usr \
        -DCMAKE_SKIP_INSTALL_RPATH=ON -DCMAKE_DISABLE_FIND_PACKAGE_Python=ON \
        -DCONVD_EMULATOR=ON $CMAKE_ARGS
    cmake --build "$output/deb" --parallel "$(nproc)" -- --quiet
    rm -f "$output"/*.deb "$output"/deb/*.deb
    (cd "$output/deb" && cpack)
    mv "$output"/deb/*.deb "$output"
}

# auditwheel puts the system's libraries into the wheel, so that its users need no packages. The
# vendors' own are far too large, and optional.
build_wheel() {
    tests/make-venv.sh "$output/venv" deploy/wheel-requirements.txt
    rm -f "$output"/*.whl "$output"/wheel/*.whl
    "$output/venv/bin/pip" wheel -q --no-deps --wheel-dir "$output/wheel" \
        --config-settings "build-dir=$output/wheel" .
    PATH=$(realpath "$output/venv/bin"):$PATH auditwheel repair --wheel-dir "$output" \
        --exclude 'libcudnn*' --exclude 'libcublas*' --exclude 'libamdhip64*' \
        "$output"/wheel/*.whl 2>"$output/auditwheel.log" || {
        cat "$output/auditwheel.log" >&2
        return 1
    }
}

[ $# -gt 0 ] || set -- deb wheel
for kind in "$@"; do
    case $kind in
    deb | wheel) ;;
    *)
        sed -n 's/^# usage/usage/p' deploy/build-packages.sh >&2
        exit 2
        ;;
    esac
done
deploy/install-packages.sh build package
for kind in "$@"; do
    if [ "$kind" = deb ]; then build_deb; else build_wheel; fi
done
find "$output" -maxdepth 1 -name '*.deb' -o -name '*.whl' | sort

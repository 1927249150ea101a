#!/bin/sh
# Installs what convd needs, builds it, and runs one convolution through a private daemon.
set -eu

cd "$(dirname "$0")/.."
build=${CONVD_BUILD_DIR:-build}

deploy/install-packages.sh build
echo "Building in $build"
cmake_version=$(cmake --version | sed -n 's/^cmake version //p')
# An existing build keeps its options. A new one has only what this machine can use.
if [ -e "$build/cmake_install.cmake" ]; then
    cmake -B "$build" --log-level=WARNING >/dev/null
elif printf '4.4\n%s\n' "$cmake_version" | sort -CV; then
    cmake --fresh --preset native -B "$build" --log-level=WARNING >/dev/null
else
    echo "$0: convd requires CMake 4.4 or later, but $(command -v cmake) is $cmake_version." \
        "PyPI has it: pipx install cmake" >&2
    exit 1
fi
cmake --build "$build" --parallel "$(nproc)"
echo "Back ends:"
sed 's/^/  /' "$build/backends.txt"
convctl=$build/bin/convctl

temp_dir=$(mktemp -d)
daemon_pid=
clean_up() {
    if [ -n "$daemon_pid" ] && kill "$daemon_pid" 2>/dev/null; then wait "$daemon_pid" || true; fi
    rm -rf "$temp_dir"
}
trap clean_up EXIT
trap 'exit 1' HUP INT TERM

unset CONVD_TOKEN
export CONVD_URL="ipc://$temp_dir/convd.sock"
: >"$temp_dir/convd.ini"
"$build/bin/convd" --listen "$CONVD_URL" --config "$temp_dir/convd.ini" --cache-dir "$temp_dir" \
    2>"$temp_dir/convd.log" &
daemon_pid=$!
attempt_count=0
until "$convctl" status >/dev/null 2>&1; do
    attempt_count=$((attempt_count + 1))
    if [ "$attempt_count" -gt 600 ] || ! kill -0 "$daemon_pid" 2>/dev/null; then
        echo "convd did not start:" >&2
        cat "$temp_dir/convd.log" >&2
        exit 1
    fi
    sleep 0.05
done

# Writes a float32 .npy file with a header of 128 bytes, from a shape and a string of 0s and 1s.
write_npy() {
    printf '\223NUMPY\001\000\166\000%-117s\n' \
        "{'descr': '<f4', 'fortran_order': False, 'shape': ($1), }"
    for bit in $2; do
        if [ "$bit" = 1 ]; then printf '\000\000\200\077'; else printf '\000\000\000\000'; fi
    done
}

image="\
  0 0 0 0 0
  0 1 1 1 0
  0 1 1 1 0
  0 1 1 1 0
  0 0 0 0 0"
write_npy "1, 1, 5, 5" "$image" >"$temp_dir/x.npy"
write_npy "1, 1, 3, 3" "1 1 1 1 1 1 1 1 1" >"$temp_dir/w.npy"

printf '\nConvolving this image with a 3x3 filter of ones:\n%s\n\n' "$image"
echo '$ convctl conv x.npy w.npy -o y.npy --padding 1 --report'
convctl=$(realpath "$convctl")
(cd "$temp_dir" && "$convctl" conv x.npy w.npy -o y.npy --padding 1 --report 2>&1)
od -An -v -j128 -tf4 -w20 "$temp_dir/y.npy" | sed 's/  */ /g; s/^/ /'

printf '\nAnd a layer of ResNet-50, timed:\n\n'
echo '$ convctl bench conv --x 1,64,56,56 --w 64,64,3,3 --padding 1 --resident-filter'
"$convctl" bench conv --x 1,64,56,56 --w 64,64,3,3 --padding 1 --resident-filter | tail -n +2

printf '\nNext, start %s, and see %s --help.\n' "$build/bin/convd" "$build/bin/convctl"

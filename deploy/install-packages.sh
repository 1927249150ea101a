#!/bin/sh
# Installs the Debian or Ubuntu packages of each named group that this machine lacks.
# With --list, prints all the packages of one group and installs nothing.
set -eu

usage="usage: $0 [--list] build|clang|test|package|root|lint|fuzz|cross|hip|bench..."

list_packages() {
    case $1 in
    build)
        echo gcc libc6-dev make cmake ninja-build pkg-config libuv1-dev libnanomsg-dev \
            libprotobuf-c-dev protobuf-c-compiler libinih-dev libsqlite3-dev libcjson-dev libssl-dev \
            libmicrohttpd-dev libsystemd-dev libxxhash-dev
        ;;
    clang) echo clang-22 ca-certificates python3-venv ;;
    test)
        echo g++ python3 python3-dev python3-venv protobuf-compiler libonnx-testdata haproxy \
            curl openssl systemd lowdown dpkg-dev file
        ;;
    package) echo g++ dpkg-dev file git lowdown patchelf python3 python3-dev python3-venv ;;
    root) echo debootstrap systemd-container ;;
    lint) echo git clang-format-22 clang-tidy-22 shellcheck ;;
    fuzz) echo clang-22 libclang-rt-22-dev libonnx-testdata ;;
    # Clang uses the linker and the startup files that come with the cross GCC.
    cross) echo clang-22 gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user ;;
    hip) echo hipcc libamdhip64-dev rocm-device-libs ;;
    bench) echo python3 python3-venv ;;
    *)
        echo "$usage" >&2
        return 2
        ;;
    esac
}

if [ "${1:-}" = --list ]; then
    packages=$(list_packages "${2:-}")
    echo "$packages" | tr ' ' '\n'
    exit
fi

[ $# -gt 0 ] || set -- ""
missing=
for group in "$@"; do
    packages=$(list_packages "$group")
    for package in $packages; do
        case $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) in
        installed*) ;;
        *) missing="$missing $package" ;;
        esac
    done
done
[ -n "$missing" ] || exit 0

if ! command -v apt-get >/dev/null; then
    echo "$0: apt-get was not found; install your system's equivalents of:$missing" >&2
    exit 1
fi

apt_get() {
    set -- env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 "$@"
    if [ "$(id -u)" -eq 0 ]; then "$@"; else sudo "$@"; fi
}

echo "Installing$missing"
apt_get update
# shellcheck disable=SC2086 # one word for each package
apt_get install -y --no-install-recommends $missing >/dev/null

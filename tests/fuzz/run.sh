#!/bin/sh
# Builds the fuzz targets under ASan and UBSan, and runs each for the given number of seconds.
# The corpora and any failing input stay in the build directory.
set -eu

case ${1:-} in
'' | *[!0-9]* | 0)
    echo "usage: $0 SECONDS [frames|requests|http|npy|descriptors|onnx]..." >&2
    exit 2
    ;;
esac
seconds=$1
shift
[ $# -gt 0 ] || set -- frames requests http npy descriptors onnx

cd "$(dirname "$0")/../.."
build=${CONVD_FUZZ_BUILD_DIR:-build-fuzz}
deploy/install-packages.sh build fuzz
cmake --preset fuzz -B "$build" --log-level=WARNING >/dev/null

# Encodes $1, one line of a seed in seeds/requests, which is a Request in protobuf's text format.
encode_request() {
    printf 'version: 1 %s' "$1" | protoc-c --encode=convd.Request -I proto convd.proto
}

# Converts the seed on standard input to the input format of requests.c.
encode_requests() {
    while read -r line; do encode_request "$line" && printf '|next|'; done
}

# Converts the seed on standard input to the input format of frames.c: the SP handshake, and then
# frames of under 64 KiB.
encode_frames() {
    printf '\0SP\0\0\060\0\0'
    while read -r line; do
        size=$(($(encode_request "$line" | wc -c) + 4))
        printf '\1\0\0\0\0\0\0%b\200\0\0\1' "$(printf '\\0%o' $((size / 256)) $((size % 256)))"
        encode_request "$line"
    done
}

# Writes the seeds of the target $1 into the corpus directory $2.
write_seeds() {
    case $1 in
    frames | requests)
        for seed in tests/fuzz/seeds/requests/*; do
            # An odd first byte selects the relay's connection.
            case $seed in *remote*) first=021 ;; *) first=020 ;; esac
            { printf %b "\\0$first" && "encode_$1" <"$seed"; } >"$2/${seed##*/}"
        done
        ;;
    onnx)
        cp tests/fuzz/seeds/onnx/* "$2"
        for model in /usr/share/libonnx-testdata/data/node/*/model.onnx; do
            cp "$model" "$2/$(basename "${model%/*}")"
        done
        ;;
    *) cp "tests/fuzz/seeds/$1"/* "$2" ;;
    esac
}

for target in "$@"; do
    cmake --build "$build" --parallel "$(nproc)" --target "fuzz_$target" -- --quiet
    corpus=$build/corpus/$target
    log=$build/$target.log
    mkdir -p "$corpus"
    write_seeds "$target" "$corpus"
    if ! "$build/bin/fuzz_$target" -max_total_time="$seconds" -timeout=60 -max_len=4096 \
        -artifact_prefix="$build/$target-" "$corpus" >"$log" 2>&1; then
        tail -n 80 "$log" >&2
        exit 1
    fi
    echo "$target: $(tail -n 1 "$log")"
done

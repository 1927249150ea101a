#!/bin/sh
# usage: ci.sh SANITIZED_BUILD
# Runs every GPU check that needs no GPU. SANITIZED_BUILD has ASan, the tests and the emulator, and
# its python/ is a release build's. Requires NVIDIA's toolkit and cuDNN, and installs HIP.
# It compiles for one CUDA target of each kind of kernel, unless $CONVD_CUDA_CODE is "all".
set -eu

[ $# -ge 1 ] || {
    sed -n 's/^# usage/usage/p' "$0" >&2
    exit 2
}
sanitized=$(realpath "$1")
plugins=$sanitized-plugins
cd "$(dirname "$0")/../.."
deploy/install-packages.sh build test hip
tests/make-venv.sh .venv tests/requirements.txt
python=$PWD/.venv/bin/python

# An unoptimized build of one instruction set is quick. The GPU kernels are optimized in any build.
cmake -B "$plugins" -G Ninja -DCMAKE_BUILD_TYPE=None -DCONVD_WERROR=ON -DCONVD_TESTS=ON \
    -DCONVD_INSTRUCTION_SETS=native -DCONVD_CUDA_CODE="${CONVD_CUDA_CODE:-sm_75;sm_80;sm_90}" \
    -DCONVD_REQUIRED_BACKENDS="cuda;cudnn;cublaslt;hip;emulator"
rm -f "$plugins/engine/gpu/backends/cuda/kernels.image"
NVCC_APPEND_FLAGS=--resource-usage cmake --build "$plugins" --target convd_cuda >"$plugins/nvcc.log" || {
    cat "$plugins/nvcc.log"
    exit 1
}
# The large tensor-core tiles must not spill registers, and ptxas must not serialize wgmma.
awk '/serialized/ { print; failed = 1 }
    /Compiling entry function/ { kernel = $0 }
    /spill stores/ && kernel ~ /convd_tensor_128x/ {
        checked_count++
        if ($5 > 0) { print kernel; print; failed = 1 }
    }
    END { exit failed || !checked_count }' "$plugins/nvcc.log"
cmake --build "$plugins" --parallel "$(nproc)" --target convd_hip convd_cudnn \
    convd_cublaslt convd_emulator convd_cudnn_model convd_cublaslt_model test_plugins \
    test_cudnn_plans test_random_problems
cmake --build "$sanitized" --parallel "$(nproc)" --target convd convd_emulator test_gpu_faults \
    test_gpu_graphs test_gpu_layer test_gpu_limits test_random_problems

run_ctest() {
    ctest --parallel "$(nproc)" --output-on-failure --no-tests=error --test-dir "$@"
}
run_ctest "$plugins" -C full -R '^(plugin|cudnn|cublaslt|gpu_random_large)_'
run_ctest "$sanitized" -R '^gpu_'

export CONVD_BUILD_DIR="$sanitized"
run_conformance() {
    CONVD_EMULATOR=wave=$1 "$python" -m pytest -q -p no:cacheprovider --device emulator -k 'not tcp' \
        tests/conformance/test_cases.py tests/conformance/test_random.py::test_random_jobs
}
run_conformance 32 &
wave32_pid=$!
status=0
run_conformance 64 || status=1
wait $wave32_pid || status=1
"$python" -m pytest -q tests/gpu || status=1
exit $status

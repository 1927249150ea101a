#!/bin/sh
# usage: run.sh [cuda:N | hip:N | emulator] [STEP]...
# Runs in a bundle from tests/gpu/pack.sh. The steps are "tests" and "report" (default: both). Logs
# go to $CONVD_RESULTS (default: results/) as they are written. PYTHON names the interpreter.
set -eu
cd "$(dirname "$0")"
python=$(command -v "${PYTHON:-python3}")
if [ -e /dev/kfd ]; then device=${1:-hip:0}; else device=${1:-cuda:0}; fi
[ $# -eq 0 ] || shift
[ $# -gt 0 ] || set -- tests report
results=${CONVD_RESULTS:-results}
mkdir -p "$results"
rm -f "$results/failed.txt"
export CONVD_BUILD_DIR="$PWD/build" PYTHONPATH="$PWD/site" PYTHONUNBUFFERED=1
# nvidia-smi numbers GPUs in this order.
export CUDA_DEVICE_ORDER=PCI_BUS_ID

# Prints the directories of a Python package, or fails. Does not import it.
find_package() {
    "$python" -c "import importlib.util as u; print(*u.find_spec('$1').submodule_search_locations)" \
        2>/dev/null
}

# The host's own packages take precedence, because its PyTorch was built against them.
for wheel in wheels/*.whl; do
    name=$(basename "$wheel")
    [ ! -e "$wheel" ] || find_package "${name%%-*}" >/dev/null || "$python" -m zipfile -e "$wheel" site
done
# convd uses the cuDNN and cuBLASLt that PyTorch uses, or else the toolkit's.
export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/cuda/lib64:/opt/rocm/lib"
for directory in $(find_package nvidia || true); do
    for library_directory in "$directory"/*/lib; do
        export LD_LIBRARY_PATH="$library_directory:$LD_LIBRARY_PATH"
    done
done

# Takes a log's name, a timeout in seconds and a command. A failure does not stop the later steps.
run_logged() {
    log=$results/$1
    shift
    start=$(date +%s)
    if timeout "$@" >"$log" 2>&1; then status=passed; else status=FAILED; fi
    echo "$log $status in $(($(date +%s) - start)) s"
    if [ $status = FAILED ]; then
        echo "$log" >>"$results/failed.txt"
        tail -n 20 "$log"
    fi
}

random_options="--count 300"
limits_options=--huge
conformance=source/tests/conformance
report_options=
if [ "$device" = emulator ]; then
    # Small enough for the emulator's speed.
    random_options="--count 30 --budget 5e4 --no-large"
    limits_options=
    conformance=$conformance/test_cases.py
    report_options=--rehearse
fi

# shellcheck disable=SC2086 # lists of words
for step; do
    case $step in
    tests)
        run_logged service.txt 120 "$python" -m pytest -q source/tests/gpu/test_service.py \
            --device "$device" &
        run_logged random.txt 120 build/bin/test_random_problems --device "$device" $random_options &
        run_logged limits.txt 120 build/bin/test_gpu_limits $limits_options "$device" &
        run_logged conformance.txt 120 "$python" -m pytest -q "$conformance" --device "$device" &
        wait
        ;;
    report)
        if find_package torch >/dev/null; then
            run_logged report.md 180 "$python" source/tests/gpu/report.py "$device" $report_options
        else
            echo "$python has no PyTorch, so there is no report; PYTHON names another interpreter."
        fi
        ;;
    *)
        sed -n 's/^# usage/usage/p' "$0" >&2
        exit 2
        ;;
    esac
done
[ ! -e "$results/failed.txt" ]

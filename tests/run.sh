#!/bin/sh
# Installs what the tests need, builds, and runs the C tests and then the Python tests.
# --full adds the long ones, those that need PyTorch or a download, and ten minutes on each fuzz
# target.
# Other arguments go to pytest.
set -eu
cd "$(dirname "$0")/.."
build=${CONVD_BUILD_DIR:-build}

deploy/install-packages.sh build test
case " $* " in
*" --full "*)
    venv=$(tests/bench/install-peers.sh python)/venv
    "$venv/bin/pip" install -q 'perf-analyzer>=2.60' 2>/dev/null ||
        echo "perf_analyzer does not install here, so its test is skipped"
    problem_count=3000
    full=yes
    ;;
*)
    venv=$PWD/.venv
    tests/make-venv.sh "$venv" tests/requirements.txt tests/requirements-no-deps.txt
    problem_count=300
    full=
    ;;
esac

# The tests cover every instruction set, also in a build that the quick start configured.
cmake -B "$build" -DCONVD_TESTS=ON -DCONVD_INSTRUCTION_SETS=all \
    -DPython_EXECUTABLE="$venv/bin/python" -DCONVD_RANDOM_ARGUMENTS="--count;$problem_count"
cmake --build "$build" --parallel "$(nproc)"

status=0
ctest --test-dir "$build" --parallel "$(nproc)" --output-on-failure --no-tests=error \
    ${full:+-C full} || status=1
"$venv/bin/python" -m pytest -q "$@" || status=1
[ -z "$full" ] || tests/aarch64/run.sh --full || status=1
[ -z "$full" ] || ! command -v nvcc >/dev/null || CONVD_CUDA_CODE=all .ci/run gpu || status=1
[ -z "$full" ] || tests/fuzz/run.sh 600 || status=1
exit $status

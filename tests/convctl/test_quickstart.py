"""Runs the README's first command against the existing build."""

import os
import re
import subprocess

from daemon_process import BUILD_DIR, ROOT


def test_quickstart_shows_the_result_the_solver_and_the_time(tmp_path):
    process = subprocess.run(
        [ROOT / "deploy/quickstart.sh"],
        cwd=tmp_path,
        env={**os.environ, "CONVD_BUILD_DIR": str(BUILD_DIR)},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    assert re.search(r"y.npy: float32 \[1,1,5,5\] by \S+ on \S+ in [\d.]+ .?s", process.stdout)
    assert "  2 4 6 4 2\n  3 6 9 6 3\n" in process.stdout
    assert "GFLOP/s" in process.stdout

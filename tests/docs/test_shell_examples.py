"""Runs the documentation's shell examples, and validates its configuration examples."""

import getpass
import json

import numpy as np
import pytest
from doc_examples import get_command_output, read_code_blocks


@pytest.fixture
def run_shell(start_daemon, build_dir, tmp_path):
    env = start_daemon().make_client_env()
    env["PATH"] = f"{build_dir}/bin:{env['PATH']}"
    (tmp_path / "build").symlink_to(build_dir)
    (tmp_path / "tests").mkdir()
    layer = {"op": "conv", "class": "stem", "x": [1, 3, 8, 8], "w": [4, 3, 3, 3]}
    (tmp_path / "tests/shapes.jsonl").write_text(json.dumps(layer) + "\n")
    return lambda script: get_command_output("sh", "-ec", script, env=env, cwd=tmp_path)


def test_convctl_examples_run(run_shell, tmp_path):
    shapes = {"x": (1, 64, 8, 8), "w": (64, 64, 3, 3), "b": (64,), "dy": (8, 64, 56, 56)}
    for name, shape in shapes.items():
        np.save(tmp_path / name, np.ones(shape, np.float32))
    run_shell("\n".join(read_code_blocks("convctl.md", "sh")))
    assert np.allclose(np.load(tmp_path / "y.npy"), np.full((1, 64, 6, 6), 64 * 9), 1e-4)
    assert np.load(tmp_path / "dx.npy").shape == shapes["dy"]


def test_monitoring_examples_run(run_shell, tmp_path):
    assert run_shell("\n".join(read_code_blocks("monitoring.md", "sh"))).count("STREAMS OF") >= 2
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]


def test_testing_examples_run(run_shell):
    problems, bench = read_code_blocks("testing.md", "sh")
    # Fewer problems, on an instruction set that every machine has.
    run_shell(problems.strip() + " --count 3 --isa generic")
    assert "stem" in run_shell(bench)


@pytest.mark.parametrize(
    "text", read_code_blocks("configuration.md", "ini") + read_code_blocks("monitoring.md", "ini")
)
def test_configuration_example_is_valid(build_dir, tmp_path, text):
    path = tmp_path / "convd.conf"
    path.touch(0o600)
    path.write_text(text.replace("user = alice", f"user = {getpass.getuser()}"))
    assert "valid" in get_command_output(build_dir / "bin/convd", "--check", "--config", path)

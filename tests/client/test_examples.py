"""Runs the documentation's examples and the example programs."""

import importlib.util
import re
import sys

import pytest
from daemon_process import ROOT
from doc_examples import get_command_output, read_code_blocks


def test_python_docs_examples_run(daemon, transport):
    program = "\n".join(read_code_blocks("python.md", "python"))
    env = {
        **daemon.make_client_env(transport),
        "CACHE_DIRECTORY": str(daemon.directory / "spawned"),
    }
    assert "naive" in get_command_output(sys.executable, "-c", program, env=env)


@pytest.mark.parametrize("index", range(len(read_code_blocks("c.md", "c"))))
def test_c_docs_example_prints_documented_output(daemon, build_dir, tmp_path, index):
    source = read_code_blocks("c.md", "c")[index]
    (tmp_path / "first.c").write_text(source)
    (tmp_path / "build").symlink_to(build_dir)
    get_command_output("sh", "-c", read_code_blocks("c.md", "sh")[0], cwd=tmp_path)
    output = get_command_output(tmp_path / "first", env=daemon.make_client_env())
    assert f"/* prints {output.strip()} */" in source


def test_first_conv_prints_expected_output(daemon, build_dir, transport):
    output = get_command_output(build_dir / "bin/first_conv", env=daemon.make_client_env(transport))
    assert output == "12 16 24 28\n"


@pytest.mark.full
def test_resnet18_example_classifies_cat(daemon, transport):
    if not all(map(importlib.util.find_spec, ("timm", "skimage"))):
        pytest.skip("needs timm and scikit-image")
    example = ROOT / "client/examples/resnet18.py"
    label, difference = get_command_output(
        sys.executable, example, env=daemon.make_client_env(transport)
    ).splitlines()
    assert "cat" in label
    assert float(re.search(r"by (\S+)", difference)[1]) <= 1e-4

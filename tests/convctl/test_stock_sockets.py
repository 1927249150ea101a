"""The examples that use no convd code, only a stock socket and the .proto file."""

import importlib.util
import subprocess
import sys

import pytest
from daemon_process import BUILD_DIR, ROOT, TIMEOUT_SECONDS
from doc_examples import get_command_output, read_code_blocks
from haproxy import CertificateAuthority

EXPECTED_OUTPUT = "303 348\n483 528\n"


@pytest.fixture(scope="module")
def generated_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("proto")
    command = ["protoc", f"--python_out={directory}", "-I", ROOT / "proto", "convd.proto"]
    subprocess.run(command, check=True)
    return directory


@pytest.fixture(params=["nanomsg", "pynng"])
def run_example(request, daemon):
    command, paths = [BUILD_DIR / "bin/stock_nanomsg"], {}
    if request.param == "pynng":
        if not importlib.util.find_spec("pynng"):
            pytest.skip("pynng is not installed")
        command = [sys.executable, ROOT / "client/examples/stock_pynng.py"]
        paths = {"PYTHONPATH": str(request.getfixturevalue("generated_directory"))}
    return lambda transport, url=None, **env: subprocess.run(
        [*command, url or daemon.get_url(transport)],
        env={**daemon.make_client_env(transport), **paths, **env},
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )


def test_example_prints_convolution_result(run_example, transport):
    process = run_example(transport)
    assert (process.returncode, process.stdout) == (0, EXPECTED_OUTPUT), process.stderr


@pytest.mark.parametrize("run_example", ["pynng"], indirect=True)
def test_pynng_example_verifies_tls_certificate(run_example, daemon, tmp_path):
    url = daemon.get_url("tls").replace("127.0.0.1", "localhost")
    process = run_example("tls", url)
    assert (process.returncode, process.stdout) == (0, EXPECTED_OUTPUT), process.stderr
    process = run_example(
        "tls", f"{url.partition('?')[0]}?ca={CertificateAuthority(tmp_path).path}"
    )
    assert (process.returncode, process.stdout) == (1, "")
    assert "socket.dial" in process.stderr


def test_protocol_manual_example_runs(daemon, generated_directory):
    pytest.importorskip("pynng")
    program = f"""
import numpy as np, pynng
from convd_pb2 import *
x, w, token = np.ones((1, 1, 3, 3), np.float32), np.ones((1, 1, 2, 2), np.float32), "{daemon.token}"
with pynng.Req0() as socket:
    socket.dial("{daemon.tcp_url}", block=True)
    exec({read_code_blocks("protocol.md", "python")[0]!r})
print(*y.shape, *np.frombuffer(y.data, np.float32))
"""
    assert (
        get_command_output(sys.executable, "-c", program, cwd=generated_directory)
        == "1 1 2 2 4.0 4.0 4.0 4.0\n"
    )


def test_example_reports_invalid_token(run_example):
    process = run_example("tcp", CONVD_TOKEN="0" * 32)
    assert process.returncode == 1
    assert "token" in process.stderr

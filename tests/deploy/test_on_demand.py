"""The daemon that the first session starts, and the README's first example under gunicorn."""

import contextlib
import json
import os
import shlex
import signal
import socket
import struct
import sys
import tempfile
from pathlib import Path

import convd
import numpy as np
import pytest
from daemon_process import BUILD_DIR, TIMEOUT_SECONDS, start_child, wait_until
from doc_examples import get_command_output, read_code_blocks
from onnx_builder import assert_close, make_model, make_node, make_random_array, save_model
from workloads import expect_error, run_in_child

pytestmark = pytest.mark.skipif(
    Path("/run/convd/convd.sock").exists(), reason="sessions would use the system's daemon"
)
WEIGHTS = make_random_array(4, 1 << 16)
X = make_random_array(1, 4)


def make_linear_model():
    nodes = [make_node("MatMul", ["x", "w"], ["wide"]), make_node("MatMul", ["wide", "v"], ["y"])]
    return make_model(nodes, {"x": ["N", 4]}, constants={"w": WEIGHTS, "v": WEIGHTS.T})


def check_output(y):
    assert_close(np.asarray(y), X.astype(float) @ WEIGHTS @ WEIGHTS.T)


def check_session(session):
    check_output(session.run(None, {"x": X})[0])


def get_daemon_pid(home):
    """Returns the process that listens on the socket below `home`, or None."""
    for path in home.rglob("convd.sock"):
        with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(OSError):
            probe.connect(str(path))
            return struct.unpack("3i", probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[
                0
            ]
    return None


def kill_daemon(home):
    if pid := get_daemon_pid(home):
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: get_daemon_pid(home) is None)


def count_daemon_starts(home):
    (log_path,) = home.rglob("convd.log")
    return log_path.read_text().count("listening on")


@pytest.fixture
def home(monkeypatch):
    """Provides an empty $HOME, without XDG_RUNTIME_DIR, and ends the daemon that starts in it."""
    # Not pytest's tmp_path, which can be too long for a socket's address.
    with tempfile.TemporaryDirectory(prefix="convd-", ignore_cleanup_errors=True) as directory:
        for variable in ("XDG_RUNTIME_DIR", "XDG_CACHE_HOME", "CACHE_DIRECTORY"):
            monkeypatch.delenv(variable, raising=False)
        monkeypatch.setenv("HOME", directory)
        monkeypatch.setenv("PYTHONPATH", str(BUILD_DIR / "python"))
        monkeypatch.setenv("CONVD_IDLE_TIMEOUT", str(TIMEOUT_SECONDS))
        yield Path(directory)
        kill_daemon(Path(directory))


def test_simultaneous_sessions_start_one_daemon_and_import_once(home, monkeypatch):
    model, load_onnx = make_linear_model().SerializeToString(), convd._native.load_onnx

    def record_import(*arguments):
        with (home / "imports").open("a") as file:
            file.write(".")
        return load_onnx(*arguments)

    def hold_session():
        session = convd.InferenceSession(model)
        check_session(session)
        (home / f"ready-{os.getpid()}").touch()
        wait_until((home / "finished").exists)

    monkeypatch.setattr(convd._native, "load_onnx", record_import)
    start_fd, release_fd = os.pipe()
    pids = []
    for _ in range(16):
        if not (pid := os.fork()):
            try:
                os.close(release_fd)
                os.read(start_fd, 1)
                hold_session()
            finally:
                os._exit(0)
        pids.append(pid)
    os.close(start_fd)
    os.close(release_fd)
    try:
        wait_until(lambda: len(list(home.glob("ready-*"))) == 16, "the sessions")
        client = convd.connect()
        assert len(client.list_names()) == 1
    finally:
        (home / "finished").touch()
        for pid in pids:
            os.waitpid(pid, 0)
    assert (home / "imports").read_text() == "."
    assert count_daemon_starts(home) == 1
    wait_until(lambda: client.list_names() == [])


def test_session_restarts_daemon_in_runtime_directory(home, monkeypatch):
    (home / "run").mkdir(0o700)
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(home / "run"))
    session = convd.InferenceSession(make_linear_model())
    assert (home / "run/convd-on-demand").stat().st_mode & 0o777 == 0o700
    with run_in_child(lambda: check_session(session)):
        kill_daemon(home)
    check_session(session)
    assert count_daemon_starts(home) == 2
    assert "session-" in get_command_output(BUILD_DIR / "bin/convctl", "list")


def test_daemon_exits_only_when_unused(home, monkeypatch):
    monkeypatch.setenv("CONVD_IDLE_TIMEOUT", "0.2")
    session = convd.InferenceSession(make_linear_model())
    (socket_path,) = home.rglob("convd.sock")

    def check_daemon_stays():
        with pytest.raises(AssertionError):
            wait_until(lambda: not socket_path.exists(), timeout=0.5)

    check_daemon_stays()
    with convd.connect() as client:
        client.upload(X, "named")
    del session
    check_daemon_stays()
    with convd.connect() as client:
        client.delete("named")
    wait_until(lambda: not socket_path.exists())


def test_daemon_does_not_start_in_world_writable_directory(home, monkeypatch):
    home.chmod(0o1777)
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(home))
    with expect_error("unavailable", match="others cannot write to"):
        convd.InferenceSession(make_linear_model())
    assert not list(home.iterdir())


def test_failure_to_start_reports_log(home, monkeypatch):
    monkeypatch.setenv("CONVD_IDLE_TIMEOUT", "soon")
    with expect_error("unavailable", match='--on-demand is "soon"'):
        convd.InferenceSession(make_linear_model())


def test_readme_example_shares_weights_among_gunicorn_workers(home, monkeypatch):
    pytest.importorskip("gunicorn")
    script = read_code_blocks("../README.md", "python")[0]
    assert sum("convd" in line for line in script.splitlines()) == 1
    (home / "app.py").write_text(script)
    save_model(make_linear_model(), home / "model.onnx")
    blocks = read_code_blocks("../README.md", "sh")
    line = next(line for block in blocks for line in block.splitlines() if line.startswith("gunic"))
    command = [sys.executable, "-m", *shlex.split(line, comments=True)]
    assert "--preload" in command and "16" in command
    monkeypatch.chdir(home)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
    command += ["--bind", f"127.0.0.1:{address[1]}", "--timeout", str(TIMEOUT_SECONDS)]
    command += ["--access-logfile", "access.log", "--access-logformat", "%(p)s"]
    server = start_child(command, home / "gunicorn.log")
    body = json.dumps(X.tolist()).encode()

    def try_connect():
        assert server.poll() is None, (home / "gunicorn.log").read_text()
        with contextlib.suppress(ConnectionRefusedError):
            return socket.create_connection(address, TIMEOUT_SECONDS)

    def run_on_every_worker():
        """Returns whether all workers have served. An incomplete request occupies its worker."""
        requests = [wait_until(try_connect) for _ in range(16)]
        for request in requests:
            request.sendall(b"POST / HTTP/1.0\r\nContent-Length: %d\r\n\r\n" % len(body))
        for request in requests:
            with request, request.makefile("rb") as response:
                request.sendall(body)
                check_output(json.loads(response.read().partition(b"\r\n\r\n")[2]))
        return len(set((home / "access.log").read_text().split())) == 16

    try:
        wait_until(run_on_every_worker, "a response from each worker")
        with convd.connect() as client:
            assert len(client.list_names()) == 1
            status = client.status()
        assert status["clients"] > 16
        weight_bytes = status["names"][0]["bytes"]
        assert weight_bytes == 2 * WEIGHTS.nbytes
        # One copy, its packed form, and each worker's arena.
        assert status["client_bytes"] < 8 * weight_bytes
        assert count_daemon_starts(home) == 1
    finally:
        server.terminate()
        server.wait(TIMEOUT_SECONDS)

"""`convd.spawn()`."""

import contextlib
import gc
import os
import select
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import convd
import numpy as np
import pytest
from daemon_process import BUILD_DIR, TIMEOUT_SECONDS, wait_until

A = np.ones((2, 2), np.float32)


@pytest.fixture(autouse=True)
def _isolate_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("CACHE_DIRECTORY", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(BUILD_DIR / "python"))


def get_socket_directory(url):
    return Path(url.removeprefix("ipc://")).parent


def test_spawned_daemon_is_private_and_cleans_up(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("CONVD_TOKEN", "meant for another daemon")
        owner = convd.spawn(device="cpu", threads=1)
    with owner, convd.connect(owner.url) as worker:
        assert stat.S_IMODE(get_socket_directory(owner.url).stat().st_mode) == 0o700
        assert (worker.matmul(A, A) == 2).all()
        assert owner.status()["devices"][0]["lanes"] == 1
        assert "listening on" in owner.log()
    assert not get_socket_directory(owner.url).exists()
    assert not Path(f"/proc/{owner.pid}").exists()
    owner.close()


def test_log_outlives_daemon_and_threads_accepts_numpy_integer():
    with convd.spawn(device="cpu", threads=np.int64(1)) as owner:
        assert owner.status()["devices"][0]["lanes"] == 1
    assert "listening on" in owner.log()


def test_spawned_daemon_outlives_spawning_thread_and_client():
    with ThreadPoolExecutor(1) as pool:
        owner = pool.submit(convd.spawn, device="cpu").result()
    tensor, pid = owner.upload(A), owner.pid
    del owner
    gc.collect()
    assert (tensor.numpy() == A).all()
    os.kill(pid, signal.SIGTERM)


@pytest.mark.parametrize("name", ["with space", "long" * 30])
def test_spawn_accepts_any_temporary_directory(tmp_path, monkeypatch, name):
    (tmp_path / name).mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / name))
    with convd.spawn(device="cpu") as owner:
        assert (owner.matmul(A, A) == 2).all()


def test_spawn_failure_reports_cause(tmp_path):
    with pytest.raises(convd.Error, match=r"did not start.*abacus") as caught:
        convd.spawn(device="abacus")
    assert caught.value.code == "unavailable"
    with pytest.raises(convd.Error, match=r"absent\.conf: No such file"):
        convd.spawn(config=tmp_path / "absent.conf")


PARENT_PROGRAM = """
import os, signal, sys, convd, numpy as np
c = convd.spawn(device="cpu")
a = np.ones((2, 2), np.float32)

if os.fork() == 0:
    with c:
        c.matmul(a, a)
    sys.exit()
assert os.wait()[1] == 0

signal.signal(signal.SIGINT, lambda *_: None)
os.killpg(0, signal.SIGINT)
assert (c.matmul(a, a) == 2).all()

side = np.broadcast_to(np.float32(1), (2048, 2048))
jobs = [c.submit.matmul(side, side, solver="naive") for _ in range(2)]
if os.fork() == 0:
    signal.pause()
print(c.pid, c.url, flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("killed", [True, False])
def test_spawned_daemon_exits_only_with_parent(killed):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [sys.executable, "-c", PARENT_PROGRAM]
    with subprocess.Popen(command, start_new_session=True, text=True, **pipes) as owner:
        try:
            pid, url = owner.stdout.readline().split()
            daemon = os.pidfd_open(int(pid))
            if killed:
                owner.kill()
            owner.stdin.close()
            assert select.select([daemon], [], [], TIMEOUT_SECONDS)[0]
            os.close(daemon)
            wait_until(lambda: not get_socket_directory(url).exists())
            assert owner.wait(TIMEOUT_SECONDS) == (-signal.SIGKILL if killed else 0)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(owner.pid, signal.SIGKILL)

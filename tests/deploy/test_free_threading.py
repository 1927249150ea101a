"""The package on a free-threaded interpreter: $CONVD_FREE_THREADED_PYTHON, or conda-forge's."""

import os
import shutil

import pytest
from daemon_process import ROOT
from doc_examples import get_command_output
from onnx_builder import make_model, make_node, save_model

PROGRAM = """
import concurrent.futures, sys, threading
import convd, numpy as np

assert not sys._is_gil_enabled()
THREAD_COUNT = 8
client, barrier = convd.connect(), threading.Barrier(THREAD_COUNT, timeout=60)
a = np.arange(16, dtype=np.float32).reshape(4, 4)
futures = [client.submit.matmul(a + index, a) for index in range(300)]
tensors = [client.upload(a) for _ in futures]

def run_thread(seed):
    barrier.wait()
    session, results = convd.InferenceSession(sys.argv[1]), []
    for index, (future, tensor) in enumerate(zip(futures, tensors)):
        x = a + seed + index
        assert (session.run(None, {"x": x})[0] == -x).all()
        own = client.submit.matmul(x, a)
        assert not concurrent.futures.wait([own, future], 60).not_done
        assert (own.result() == x @ a).all() and (future.result() == (a + index) @ a).all()
        results.append(id(future.result()))
        tensor.free()
    return tuple(results)

with concurrent.futures.ThreadPoolExecutor(THREAD_COUNT) as pool:
    assert len(set(pool.map(run_thread, range(THREAD_COUNT)))) == 1
assert not sys._is_gil_enabled()
"""


@pytest.mark.full
def test_threads_share_objects_without_gil(daemon, tmp_path):
    if not (python := os.environ.get("CONVD_FREE_THREADED_PYTHON")):
        if not shutil.which("micromamba"):
            pytest.skip("needs micromamba or CONVD_FREE_THREADED_PYTHON")
        packages = ["-c", "conda-forge", "python-freethreading", "numpy", "pip"]
        get_command_output("micromamba", "create", "-y", "-p", tmp_path / "env", *packages)
        python = tmp_path / "env/bin/python"
    env = {**daemon.make_client_env(), "PYTHONPATH": str(tmp_path / "site")}
    env |= {"CMAKE_ARGS": "-DCONVD_CLIENT_ONLY=ON", "XDG_RUNTIME_DIR": str(tmp_path)}
    install = [python, "-m", "pip", "install", "--no-deps", "-t", tmp_path / "site", ROOT]
    get_command_output(*install, env=env)
    model = make_model([make_node("Neg", ["x"], ["y"])], {"x": [4, 4]})
    get_command_output(python, "-c", PROGRAM, save_model(model, tmp_path / "net.onnx"), env=env)

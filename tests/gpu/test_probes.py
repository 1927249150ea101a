"""Tests that start-up probes disable a GPU kernel that is wrong, hangs or loses the device."""

from urllib.request import urlopen

import convd
import numpy as np
import pytest
import reference
from daemon_process import BUILD_DIR, find_free_port

pytestmark = pytest.mark.skipif(
    not (BUILD_DIR / "lib/libconvd_emulator.so").exists(), reason="the emulator was not built"
)

RANDOM = np.random.default_rng(1)
X = RANDOM.standard_normal((1, 34, 34, 32), np.float32)
W = RANDOM.standard_normal((32, 1, 3, 3), np.float32)
OPTIONS = {"groups": 32, "layout": "nhwc"}
SOLVER = "depthwise-vector"


def start_faulty_daemon(start_daemon, settings="", *args, **env):
    env["CONVD_EMULATOR"] = f"faulty_kernel=depthwise_vector,tensor_cores=0{settings}"
    return start_daemon(*args, devices=["emulator"], env=env)


def check_solver_is_disabled(daemon):
    with daemon.connect() as client:
        y = client.conv(X, client.upload(W), **OPTIONS)
        reference.assert_matches(np.moveaxis(y, 3, 1), "conv", np.moveaxis(X, 3, 1), W, groups=32)
        with pytest.raises(convd.Error, match="failed its probe"):
            client.conv(X, W, solver=SOLVER, **OPTIONS)


def test_planner_chooses_solver_under_test(start_daemon):
    daemon = start_daemon(devices=["emulator"], env={"CONVD_EMULATOR": "tensor_cores=0"})
    with daemon.connect() as client:
        future = client.submit.conv(X, client.upload(W), **OPTIONS)
        assert future.report()["plan"] == SOLVER


def test_wrong_kernel_is_disabled_and_result_is_cached(start_daemon):
    address = f"127.0.0.1:{find_free_port()}"
    daemon = start_faulty_daemon(start_daemon, "", "--metrics", address)
    check_solver_is_disabled(daemon)
    with urlopen(f"http://{address}/metrics") as response:
        assert 'convd_device_failed_checks{device="emulator"} 1\n' in response.read().decode()
    daemon.stop()
    check_solver_is_disabled(daemon.start())
    assert daemon.read_log().count("probing the solvers") == 1
    assert daemon.read_log().count("is disabled") == 2
    assert f"{SOLVER} is disabled on emulator: on float32 input" in daemon.read_log()


@pytest.mark.parametrize("kernel_fault", [1, 2], ids=["hangs", "loses the device"])
def test_fatal_kernel_terminates_only_probe_process(start_daemon, kernel_fault):
    daemon = start_faulty_daemon(
        start_daemon, f",kernel_fault={kernel_fault}", CONVD_PROBE_TIMEOUT_MS="3000"
    )
    check_solver_is_disabled(daemon)
    assert f"{SOLVER} is disabled on emulator: its probe ended the process" in daemon.read_log()
    assert not list(daemon.cache_dir.glob("probes-*"))


@pytest.mark.parametrize("kernel", ["map_vector", "pool_scalar", "resample_vector", "rows_scalar"])
def test_wrong_auxiliary_kernel_moves_graphs_to_the_cpu(start_daemon, kernel):
    env = {"CONVD_EMULATOR": f"faulty_kernel={kernel},tensor_cores=0"}
    daemon = start_daemon(devices=["emulator", "cpu"], env=env)
    graph = convd.Graph()
    with daemon.connect() as client:
        model = client.load_graph(graph, graph.node("tanh", graph.input(X.shape)))
        np.testing.assert_allclose(model(X), np.tanh(X), atol=1e-6)
        with pytest.raises(convd.Error, match="failed their probe"):
            model(X, device="emulator")
    assert "glue is disabled on emulator" in daemon.read_log()

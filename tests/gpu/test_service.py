"""Tests networks and the service's sandbox, on the GPU that --device names or on the emulator.

These use only the public client, so that the bundle for a GPU host can run them."""

import concurrent.futures
import contextlib
import ctypes
import sys
import time

import convd
import numpy as np
import pytest
from daemon_process import BUILD_DIR, suspend_daemon, wait_until

PR_SET_MDWE, PR_GET_MDWE = 65, 66
# Since Linux 6.3, this is how systemd applies MemoryDenyWriteExecute.
DENY_WRITE_EXECUTE = (
    sys.executable,
    "-c",
    f"import ctypes, os, sys; assert not ctypes.CDLL(None).prctl({PR_SET_MDWE}, 1, 0, 0, 0);"
    "os.execv(sys.argv[1], sys.argv[1:])",
)
WORKER_COUNT = 16


@pytest.fixture
def gpu(devices):
    if devices != ["cpu"]:
        return devices[0]
    if not (BUILD_DIR / "lib/libconvd_emulator.so").exists():
        pytest.skip("the emulator was not built")
    return "emulator"


@pytest.fixture
def start_gpu_daemon(start_daemon, gpu):
    def start(env=None, **options):
        env = {"CONVD_EMULATOR": "large_card=1", **(env or {})}
        return start_daemon(devices=[gpu, "cpu"], env=env, **options)

    return start


def load_network(client, channel_count, name=None):
    """Loads a network that uses every kind of GPU kernel that a graph can use."""
    random, graph = np.random.default_rng(channel_count), convd.Graph()

    def generate_weights(*shape):
        return (random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32)

    x = graph.input((-1, 3, -1, -1))
    x = graph.node(
        "conv",
        x,
        generate_weights(channel_count, 3, 3, 3),
        generate_weights(channel_count),
        padding=1,
    )
    x = graph.node("activation", x, activation="silu")
    y = graph.node("max_pool", x, window=(3, 3), stride=2, padding=1)
    y = graph.node(
        "conv", y, generate_weights(channel_count, 1, 5, 5), padding=2, groups=channel_count
    )
    scale = graph.node("hard_sigmoid", graph.node("mean", y, [2, 3], keep_axes=True), alpha=1)
    y = graph.node("resize", graph.node("multiply", y, scale), [1.0, 1.0, 2.0, 2.0])
    y = graph.node(
        "conv",
        graph.node("concat", y, x, axis=1),
        generate_weights(channel_count, 2 * channel_count, 1, 1),
    )
    y = graph.node("average_pool", graph.node("add", y, x), window=(2, 2), stride=2)
    y = graph.node("transpose", y, [0, 2, 3, 1])
    y = graph.node(
        "layer_norm",
        y,
        generate_weights(channel_count),
        generate_weights(channel_count),
        axis=3,
        alpha=1e-5,
    )
    y = graph.node(
        "softmax",
        graph.node("matmul", y, generate_weights(channel_count, 2 * channel_count)),
        axis=3,
    )
    return client.load_graph(graph, y, name=name)


def generate_images(count, gpu, seed=0):
    size = 6 if gpu == "emulator" else 64
    return np.random.default_rng(seed).standard_normal((count, 3, size, size), np.float32)


def assert_close(actual, expected):
    assert np.linalg.norm(actual - expected) <= 1e-5 * np.linalg.norm(expected)


def check_replays(client, gpu, channel_count):
    model = load_network(client, channel_count)
    for run in range(4):
        x = generate_images(2, gpu, run)
        expected = model(x, device="cpu")
        assert_close(model(x, device=gpu), expected)
        resident = client.copy(x, resident=True, device=gpu)
        assert_close(model(resident, device=gpu, resident=True).numpy(), expected)


def test_networks_match_the_cpu_when_launched_and_when_replayed(start_gpu_daemon, gpu):
    daemon = start_gpu_daemon()
    with daemon.connect() as client:
        for channel_count in 7, 32:
            check_replays(client, gpu, channel_count)
    assert "is disabled" not in daemon.read_log()
    assert "one by one" not in daemon.read_log()


def test_concurrent_requests_run_in_batches(start_gpu_daemon, gpu):
    daemon = start_gpu_daemon()
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(daemon.connect()) for _ in range(WORKER_COUNT)]
        images = generate_images(WORKER_COUNT, gpu)
        expected = load_network(clients[0], 16, "network")(images, device="cpu")
        models = [client.open_model("network") for client in clients]

        def run_round():
            before = clients[0].status()["jobs_merged"]
            with concurrent.futures.ThreadPoolExecutor(WORKER_COUNT) as pool:
                # All requests arrive at once, however slow this process is.
                with suspend_daemon(daemon):
                    results = [
                        pool.submit(model, images[i : i + 1], device=gpu)
                        for i, model in enumerate(models)
                    ]
                    time.sleep(0.05)
                assert_close(np.concatenate([result.result() for result in results]), expected)
            return clients[0].status()["jobs_merged"] - before >= WORKER_COUNT // 2

        for _ in range(3):
            wait_until(run_round, "a round in which most requests ran in batches")


@pytest.mark.parametrize("compiles_ptx", [False, True])
def test_daemon_serves_without_writable_executable_memory(
    start_gpu_daemon, gpu, compiles_ptx, tmp_path
):
    if ctypes.CDLL(None).prctl(PR_GET_MDWE, 0, 0, 0, 0) < 0:
        pytest.skip("the kernel lacks PR_SET_MDWE")
    if compiles_ptx and not (gpu.startswith("cuda") and "compute_" in read_backends()):
        pytest.skip("there is no PTX to compile")
    env = {"CUDA_CACHE_PATH": str(tmp_path)}
    if compiles_ptx:
        # cuDNN and cuBLASLt would take minutes to compile theirs.
        env |= {"CUDA_FORCE_PTX_JIT": "1", "CONVD_GPU_LIBRARIES": "0"}
    daemon = start_gpu_daemon(env, wrapper=DENY_WRITE_EXECUTE)
    with daemon.connect() as client:
        check_replays(client, gpu, 32)
    assert "is disabled" not in daemon.read_log()


def read_backends():
    return (BUILD_DIR / "backends.txt").read_text()

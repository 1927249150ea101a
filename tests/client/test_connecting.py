"""Daemon discovery, timeouts, and daemons that are absent, hung or killed."""

import pickle
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import convd
import numpy as np
import pytest
from daemon_process import TIMEOUT_SECONDS, find_free_port, suspend_daemon, wait_until
from workloads import (
    check_matmul,
    expect_error,
    make_matmul_case,
    run_long_matmul,
    wait_for_job_count,
)


@pytest.mark.parametrize(
    ("url", "code", "pattern"),
    [
        ("/a/path", "invalid_argument", "neither ipc:///path nor tcp://host:port"),
        ("ipc://", "invalid_argument", "0 bytes"),
        ("ipc:///" + "x" * 200, "invalid_argument", "201 bytes"),
        ("ipc:///" + "x" * 2000, "invalid_argument", "longer than"),
        ("tcp://127.0.0.1", "invalid_argument", "host:port"),
        ("tcp://127.0.0.1:70000", "invalid_argument", "host:port"),
        ("tcp://:80", "invalid_argument", "host:port"),
        ("tls+tcp://127.0.0.1", "invalid_argument", r"tls\+tcp://host:port"),
        ("tls+tcp://127.0.0.1:1?verify=no", "invalid_argument", "ca=FILE"),
        ("tls+tcp://127.0.0.1:1?ca=", "invalid_argument", "ca=FILE"),
        ("tcp://127.0.0.1:1?ca=ca.pem", "invalid_argument", "tcp://host:port"),
    ],
    ids=lambda value: value[:24],
)
def test_invalid_url_is_rejected(url, code, pattern):
    with expect_error(code, match=pattern):
        convd.connect(url)


def test_absent_daemon_error_suggests_command(daemon):
    for url in (f"ipc://{daemon.directory}/absent.sock", f"tcp://127.0.0.1:{find_free_port()}"):
        with expect_error("unavailable", match=f"convd --listen {url}"):
            convd.connect(url)


def test_url_and_token_come_from_environment(daemon, monkeypatch):
    monkeypatch.setenv("CONVD_URL", daemon.tcp_url)
    monkeypatch.setenv("CONVD_TOKEN", daemon.token)
    with convd.connect() as client:
        assert client.status()["tenant"] == "test"


def test_default_url_is_in_runtime_directory(daemon, monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(daemon.directory))
    with convd.connect() as client:
        check_matmul(client)


def test_host_names_are_resolved(daemon):
    with convd.connect(f"tcp://localhost:{daemon.port}", daemon.token) as client:
        check_matmul(client)


def test_wrong_token_is_rejected(daemon, transport):
    with expect_error("unauthenticated"):
        daemon.connect(transport, token="0" * 32)


def test_connect_times_out_without_greeting():
    with (
        socket.create_server(("127.0.0.1", 0)) as silent_listener,
        expect_error("timeout", match=r"0\.1 s"),
    ):
        convd.connect(f"tcp://127.0.0.1:{silent_listener.getsockname()[1]}", timeout=0.1)


def test_connect_rejects_other_protocol():
    with socket.create_server(("127.0.0.1", 0)) as other, ThreadPoolExecutor() as pool:
        attempt = pool.submit(convd.connect, f"tcp://127.0.0.1:{other.getsockname()[1]}")
        with other.accept()[0] as connection, expect_error("protocol", match="not a convd daemon"):
            connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            attempt.result()


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), "1"])
def test_invalid_timeout_is_rejected(daemon, timeout):
    with expect_error("invalid_argument", match="timeout"):
        daemon.connect(timeout=timeout)


def test_error_can_be_pickled():
    error = pickle.loads(pickle.dumps(convd.Error("why", "not_found")))
    assert (str(error), error.code) == ("why", "not_found")


def test_timeout_cancels_the_job(daemon, transport, local_client):
    with daemon.connect(transport, timeout=1) as client:
        with expect_error("timeout"):
            run_long_matmul(client)
        wait_for_job_count(local_client, 0)
        check_matmul(client)


def test_late_result_does_not_overwrite_reused_memory(start_daemon):
    daemon = start_daemon()
    a, b, _ = make_matmul_case(32)
    with daemon.connect(timeout=1) as client:
        tensors = client.upload(a), client.upload(b)
        client.matmul(*tensors)
        with suspend_daemon(daemon), expect_error("timeout"):
            client.matmul(*tensors)
        new_buffer = client.empty(a.shape)
        new_buffer[...] = 7
        check_matmul(client)
        assert (new_buffer == 7).all()


def test_deadline_expires_job(client):
    with expect_error("deadline_exceeded"):
        run_long_matmul(client, deadline=0.02)


def test_daemon_crash_fails_calls_and_futures(start_daemon, transport):
    daemon = start_daemon(tcp=True)
    with daemon.connect(transport, reconnect_timeout=0.2) as client, ThreadPoolExecutor() as pool:
        earlier_result = check_matmul(client)
        future, call = run_long_matmul(client.submit), pool.submit(run_long_matmul, client)
        wait_for_job_count(client, 2)
        daemon.kill()
        for operation in (call.result, future.result, client.status):
            with expect_error("unavailable", "client_lost", match="daemon"):
                operation()
    np.testing.assert_array_equal(earlier_result, make_matmul_case(5)[2])


def test_restart_keeps_client_but_invalidates_handles(start_daemon, transport):
    daemon = start_daemon(tcp=True)
    a, b, expected = make_matmul_case(8)
    with daemon.connect(transport) as client:
        stale_tensor, shared = client.upload(b), client.empty(a.shape)
        shared[...] = a
        daemon.stop()
        daemon.start()
        np.testing.assert_array_equal(client.matmul(shared, b), expected)
        new_tensor = client.upload(b)
        with expect_error("client_lost", match="b is a tensor from before the daemon restarted"):
            client.matmul(a, stale_tensor)
        stale_tensor.free()
        np.testing.assert_array_equal(client.matmul(shared, new_tensor), expected)


def test_busy_threads_survive_restarts(start_daemon, transport):
    """A call may fail while the daemon is down, but never hangs or returns a wrong result."""
    daemon = start_daemon(tcp=True)
    stop_event, successes = threading.Event(), [0] * 4

    def run_worker(index):
        a, b, expected = make_matmul_case(10 + 200 * index, index)
        while not stop_event.is_set():
            try:
                shared = client.empty(a.shape)
                shared[...] = a
                np.testing.assert_array_equal(
                    client.submit.matmul(shared, client.upload(b)).result(), expected
                )
                np.testing.assert_array_equal(client.matmul(shared, b), expected)
                successes[index] += 1
            except convd.Error as error:
                assert error.code in ("unavailable", "client_lost"), error
                stop_event.wait(0.002)

    with daemon.connect(transport) as client, ThreadPoolExecutor(4) as pool:
        workers = [pool.submit(run_worker, index) for index in range(4)]
        try:
            for _ in range(4):
                daemon.kill()
                daemon.start()
                successes[:] = [0] * 4
                wait_until(lambda: all(successes) or any(worker.done() for worker in workers))
        finally:
            stop_event.set()
        for worker in workers:
            worker.result()


def test_close_interrupts_calls_on_other_threads(daemon, transport, local_client):
    client = daemon.connect(transport)
    with ThreadPoolExecutor() as pool:
        future, call = run_long_matmul(client.submit), pool.submit(run_long_matmul, client)
        wait_for_job_count(local_client, 2)
        client.close()
        for operation in (call.result, future.result):
            with expect_error("unavailable", "cancelled", "client_lost"):
                operation()
    with expect_error("unavailable", match="closed"):
        client.status()
    client.close()
    wait_for_job_count(local_client, 0)


@pytest.mark.parametrize(
    "call", ["run_long_matmul(client)", "run_long_matmul(client.submit).result()"]
)
def test_sigint_interrupts_call_and_cancels_job(daemon, transport, local_client, call):
    program = f"""
import sys
sys.path[:0] = {sys.path!r}
import convd, signal
from workloads import check_matmul, run_long_matmul
signal.signal(signal.SIGINT, signal.default_int_handler)
client = convd.connect()
try:
    {call}
except KeyboardInterrupt:
    check_matmul(client)
    sys.exit(42)
"""
    with subprocess.Popen(
        [sys.executable, "-c", program], env=daemon.make_client_env(transport)
    ) as child:
        try:
            wait_for_job_count(local_client, 1)
            child.send_signal(signal.SIGINT)
            assert child.wait(TIMEOUT_SECONDS) == 42
        finally:
            child.kill()
    wait_for_job_count(local_client, 0)


def test_threads_share_client(client):
    """Uses more threads than the client has connections."""
    start = threading.Barrier(80)

    def run_worker(seed):
        start.wait()
        for size in (3, 40, 9):
            check_matmul(client, size, seed)
            a, b, expected = make_matmul_case(size, seed)
            np.testing.assert_array_equal(
                client.submit.matmul(a, client.upload(b)).result(), expected
            )

    with ThreadPoolExecutor(80) as pool:
        list(pool.map(run_worker, range(80)))


def test_close_frees_daemon_resources(start_daemon, transport):
    daemon = start_daemon(tcp=True)
    with daemon.connect() as observer:
        with daemon.connect(transport) as client:
            allocations = (
                client.upload(np.ones(1 << 20, np.float32)),
                client.empty(1 << 20),
                check_matmul(client),
            )
            assert observer.status()["client_bytes"] >= 4 << 20
        wait_until(lambda: observer.status()["client_bytes"] == 0)
        assert observer.status()["clients"] == 1
    allocations[1][...] = 3
    np.testing.assert_array_equal(allocations[2], make_matmul_case(5)[2])

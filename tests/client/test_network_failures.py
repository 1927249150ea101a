"""Remote clients on connections that fail."""

import os
import signal
import time
from pathlib import Path

import convd
import numpy as np
import pytest
from daemon_process import TIMEOUT_SECONDS, wait_until
from faulty_proxy import FaultyProxy
from workloads import check_matmul, expect_error, make_matmul_case, run_long_matmul


@pytest.fixture
def remote_daemon(start_daemon):
    return start_daemon(tcp=True)


def get_job_counts(daemon):
    with daemon.connect() as observer:
        status = observer.status()
    return status["jobs_done"], status["jobs_failed"]


def test_no_job_is_lost_or_run_twice(remote_daemon):
    with (
        FaultyProxy(remote_daemon.port, delay=0.001) as faulty_proxy,
        convd.connect(
            faulty_proxy.url,
            remote_daemon.token,
            TIMEOUT_SECONDS,
            reconnect_timeout=TIMEOUT_SECONDS,
        ) as client,
    ):
        faulty_proxy.reset_probability = 0.08
        jobs = [make_matmul_case(4 + seed % 30, seed) for seed in range(60)]
        futures = []
        for a, b, expected in jobs:
            futures.append(client.submit.matmul(a, b))
            np.testing.assert_array_equal(client.matmul(a, b), expected)
        for future, (_, _, expected) in zip(futures, jobs, strict=True):
            np.testing.assert_array_equal(future.result(), expected)
        faulty_proxy.reset_probability = 0.03
        large_array = np.arange(1_500_000, dtype=np.int32)
        np.testing.assert_array_equal(client.upload(large_array).numpy(), large_array)
        assert faulty_proxy.reset_count > 10
    assert get_job_counts(remote_daemon) == (2 * len(jobs), 0)


def test_dropped_reply_is_requested_again(remote_daemon):
    with (
        FaultyProxy(remote_daemon.port) as faulty_proxy,
        convd.connect(faulty_proxy.url, remote_daemon.token, TIMEOUT_SECONDS) as client,
    ):
        faulty_proxy.drop_next_reply = True
        check_matmul(client)
        assert not faulty_proxy.drop_next_reply
    assert get_job_counts(remote_daemon) == (1, 0)


def test_handles_survive_an_outage_that_fails_a_call(remote_daemon):
    a, b, expected = make_matmul_case(5)
    with (
        FaultyProxy(remote_daemon.port) as faulty_proxy,
        convd.connect(
            faulty_proxy.url, remote_daemon.token, TIMEOUT_SECONDS, reconnect_timeout=0.2
        ) as client,
    ):
        tensor = client.upload(b)
        faulty_proxy.reset_probability = 1
        with expect_error("unavailable", match="link"):
            client.matmul(a, tensor)
        faulty_proxy.reset_probability = 0
        np.testing.assert_array_equal(client.matmul(a, tensor), expected)


def test_relay_restart_keeps_handles_and_jobs(remote_daemon):
    a, b, expected = make_matmul_case(5)
    pid = remote_daemon.pid
    with remote_daemon.connect("tcp", reconnect_timeout=TIMEOUT_SECONDS) as client:
        tensor, future = client.upload(b), run_long_matmul(client.submit)
        for _ in range(3):
            (relay,) = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
            os.kill(int(relay), signal.SIGKILL)
            np.testing.assert_array_equal(client.matmul(a, tensor), expected)
        future.cancel()
        with expect_error("cancelled"):
            future.result()


def test_lease_survives_idling_but_expires_when_disconnected(start_daemon):
    daemon = start_daemon(tcp=True, config="[daemon]\nlease_seconds = 2")
    a, b, expected = make_matmul_case(5)
    with (
        FaultyProxy(daemon.port) as faulty_proxy,
        convd.connect(faulty_proxy.url, daemon.token, TIMEOUT_SECONDS) as disconnected_client,
        daemon.connect("tcp") as idle_client,
    ):
        kept_tensor, lost_tensor = idle_client.upload(b), disconnected_client.upload(b)
        faulty_proxy.is_down = True
        time.sleep(3)
        np.testing.assert_array_equal(idle_client.matmul(a, kept_tensor), expected)
        wait_until(lambda: idle_client.status()["clients"] == 1)
        faulty_proxy.is_down = False
        with expect_error("client_lost", match="lease"):
            disconnected_client.matmul(a, lost_tensor)
        check_matmul(disconnected_client)

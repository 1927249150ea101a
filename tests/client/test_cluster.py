"""Several daemons behind HAProxy, with the shipped configuration."""

import contextlib
import itertools
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import convd
import numpy as np
import pytest
from daemon_process import TIMEOUT_SECONDS, find_free_port, suspend_daemon, wait_until
from faulty_proxy import FaultyProxy
from workloads import expect_error, make_matmul_case

TOKEN = "0123456789abcdef" * 2
FAILOVER_ERROR_CODES = ("client_lost", "unavailable")


class Cluster:
    """Two daemons, each of which stores its own index in the tensor "daemon_index"."""

    def __init__(self, start_daemon, start_proxy, stack, changes):
        self.daemons, servers, self.stack = [], [], stack
        for index in range(2):
            port = find_free_port()
            config = f"[daemon]\nmetrics = 127.0.0.1:{port}\n[tenant shared]\ntoken = {TOKEN}"
            self.daemons.append(start_daemon(tcp=True, config=config))
            servers.append(f"127.0.0.1:{self.daemons[index].port} port {port}")
            self.publish_index(index)
        self.proxy = start_proxy(*servers, changes=changes)
        self.sources = (f"127.0.0.{number}" for number in itertools.count(2))

    def publish_index(self, index):
        with self.daemons[index].connect(token=TOKEN) as client:
            client.upload(np.int32([index]), "daemon_index")

    def restart(self, index):
        self.daemons[index].start()
        self.publish_index(index)
        self.wait_for_health(True, True)

    def wait_for_health(self, *healthy):
        wait_until(lambda: self.proxy.get_server_health() == list(healthy), f"the health {healthy}")

    def connect(self, host):
        url = self.proxy.make_url(host.address)
        return self.stack.enter_context(
            convd.connect(url, TOKEN, TIMEOUT_SECONDS, reconnect_timeout=TIMEOUT_SECONDS)
        )

    def find_host_served_by(self, index):
        """Returns a proxy with a new source address that HAProxy routes to daemon `index`."""
        for source in itertools.islice(self.sources, 40):
            host = self.stack.enter_context(FaultyProxy(self.proxy.port, source=source))
            with self.connect(host) as client:
                if get_daemon_index(client) == index:
                    return host
        pytest.fail(f"no address was sent to daemon {index}")


@pytest.fixture
def start_cluster(start_daemon, start_proxy):
    with contextlib.ExitStack() as stack:
        yield lambda changes=None: Cluster(start_daemon, start_proxy, stack, changes)


def get_daemon_index(client):
    return client.open("daemon_index").numpy()[0]


class Worker:
    """Checks every result, and uploads its weights again when they are lost."""

    def __init__(self, client, size, seed):
        self.client, (self.a, self.b, self.expected) = client, make_matmul_case(size, seed)
        self.daemon_indices, self.errors = [], []

    def run(self, stop_event):
        weights = None
        for scale in itertools.cycle(range(1, 8)):
            if stop_event.is_set():
                return
            try:
                weights = weights or (self.client.upload(self.b), self.client.open("daemon_index"))
                future = self.client.submit.matmul(-scale * self.a, weights[0])
                actual = self.client.matmul(scale * self.a, weights[0])
                assert np.array_equal(actual, scale * self.expected)
                assert np.array_equal(future.result(), -scale * self.expected)
                self.daemon_indices.append(weights[1].numpy()[0])
            except convd.Error as error:
                assert error.code in FAILOVER_ERROR_CODES, error
                self.errors.append(error)
                weights = None


def test_failover_under_load_gives_no_wrong_result(start_cluster):
    cluster, stop_event = start_cluster(), threading.Event()
    hosts = [cluster.find_host_served_by(index) for index in (0, 1)]
    failing_workers, surviving_workers = (
        [Worker(cluster.connect(host), size, seed + size) for size in (8, 40, 600)]
        for seed, host in enumerate(hosts)
    )
    with ThreadPoolExecutor(6) as pool:
        futures = [
            pool.submit(worker.run, stop_event) for worker in failing_workers + surviving_workers
        ]

        def wait_for_results(workers, daemon_index):
            for worker in workers:
                target_count = worker.daemon_indices.count(daemon_index) + 2
                wait_until(
                    lambda w=worker, n=target_count: (
                        w.daemon_indices.count(daemon_index) >= n
                        or any(run.done() for run in futures)
                    )
                )

        try:
            wait_for_results(failing_workers, 0)
            cluster.daemons[0].kill()
            wait_for_results(failing_workers + surviving_workers, 1)
            errors = [len(worker.errors) for worker in failing_workers]
            cluster.restart(0)
            assert get_daemon_index(cluster.connect(hosts[0])) == 1
            cluster.find_host_served_by(0)
            wait_for_results(failing_workers + surviving_workers, 1)
        finally:
            stop_event.set()
    for run in futures:
        run.result()
    assert all(errors) and [len(worker.errors) for worker in failing_workers] == errors
    assert all(worker.daemon_indices == sorted(worker.daemon_indices) for worker in failing_workers)
    assert all(
        set(worker.daemon_indices) == {1} and not worker.errors for worker in surviving_workers
    )


@pytest.mark.full
@pytest.mark.parametrize("event", ["expiry", "reload"])
def test_failed_over_client_stays_on_new_daemon(start_cluster, event):
    short_timeouts = (
        {"expire 10m": "expire 2s"} if event == "expiry" else {"-after 5m": "-after 1s"}
    )
    cluster = start_cluster(short_timeouts)
    host, large_array = cluster.find_host_served_by(0), np.arange(1 << 20, dtype=np.int32)
    cluster.daemons[0].kill()
    # HAProxy has not detected the failure yet.
    tensor = cluster.connect(host).upload(large_array)
    cluster.restart(0)
    # For its first ten seconds, HAProxy waits to receive a stick table and does not send its own.
    time.sleep(11)
    if event == "reload":
        cluster.proxy.reload()
    assert get_daemon_index(cluster.connect(host)) == 1
    np.testing.assert_array_equal(tensor.numpy(), large_array)


def test_relay_restart_does_not_reroute_clients(start_cluster):
    cluster = start_cluster()
    client = cluster.connect(cluster.find_host_served_by(0))
    tensor, pid = client.upload(np.int32([7])), cluster.daemons[0].pid
    with open(f"/proc/{pid}/task/{pid}/children") as children:
        os.kill(int(children.read()), signal.SIGKILL)
    assert tensor.numpy() == 7


@pytest.mark.full
def test_clients_fail_over_from_hung_daemon(start_cluster):
    cluster = start_cluster()
    client = cluster.connect(cluster.find_host_served_by(0))
    tensor = client.upload(np.int32([7]))
    with suspend_daemon(cluster.daemons[0]):
        with expect_error("client_lost"):
            tensor.numpy()
        cluster.wait_for_health(False, True)
        assert get_daemon_index(client) == 1


def test_connections_per_source_address_are_limited(start_cluster):
    cluster = start_cluster({"gt 1000": "gt 3"})
    limited_host, other = cluster.find_host_served_by(0), cluster.find_host_served_by(0)
    with expect_error("unavailable", match="room for this connection"):
        for _ in range(4):
            cluster.connect(limited_host)
    assert get_daemon_index(cluster.connect(other)) == 0

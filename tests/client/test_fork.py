"""Client behavior in the parent and the child after fork()."""

import asyncio
import select
import threading

import numpy as np
import pytest
from daemon_process import TIMEOUT_SECONDS
from workloads import check_matmul, expect_error, make_matmul_case, run_in_child, run_long_matmul

pytestmark = pytest.mark.filterwarnings("ignore:This process.*multi-threaded")


def test_parent_and_child_both_run_jobs(client):
    a, b, expected = make_matmul_case(6)
    tensor = client.upload(b)

    def check_child():
        check_matmul(client, seed=1)
        np.testing.assert_array_equal(client.submit.matmul(a, b).result(), expected)
        with expect_error("client_lost", match="forked"):
            client.matmul(a, tensor)
        tensor.free()
        with run_in_child(lambda: check_matmul(client, seed=2)):
            client.close()

    with run_in_child(check_child):
        check_matmul(client, seed=3)
    np.testing.assert_array_equal(client.matmul(a, tensor), expected)


def test_inherited_memory_is_private_to_each_process(client):
    a, b, expected = make_matmul_case(20)
    results = [client.matmul(a, b) for _ in range(3)]
    shared = client.empty(a.shape)
    shared[...] = a

    def check_child():
        np.testing.assert_array_equal(results, [expected] * 3)
        np.testing.assert_array_equal(client.matmul(shared, b, out=results[0]), expected)
        results[0][...] = shared[...] = -1

    with run_in_child(check_child):
        results[1] += 1
        results.pop()
        shared[...] = b
        check_matmul(client, 20, seed=1)
    np.testing.assert_array_equal(results[0], expected)
    np.testing.assert_array_equal(client.matmul(shared, a), b @ a)


def test_child_cannot_affect_parent_futures(client):
    futures = [run_long_matmul(client.submit)]
    futures[0].fileno()

    def check_child():
        assert select.select(futures, [], [], 0)[0]
        with expect_error("client_lost", match="forked"):
            futures[0].result()
        futures[0].cancel()
        futures.clear()

    with run_in_child(check_child):
        pass
    assert not select.select(futures, [], [], 0)[0]
    futures[0].cancel()


def test_parent_and_child_both_await_futures(local_client):
    a, b, expected = make_matmul_case(150)

    def await_matmul():
        future = local_client.submit.matmul(a, b, solver="naive")
        np.testing.assert_array_equal(
            asyncio.run(asyncio.wait_for(future, TIMEOUT_SECONDS)), expected
        )

    await_matmul()
    with run_in_child(await_matmul):
        await_matmul()


def test_fork_is_safe_during_calls_on_other_threads(client):
    stop_event, failures = threading.Event(), []
    a, b, expected = make_matmul_case(8)

    def run_jobs():
        while not stop_event.is_set():
            if not (client.submit.matmul(a, b).result() == client.matmul(a, b)).all():
                failures.append("a wrong result")

    threads = [threading.Thread(target=run_jobs) for _ in range(3)]
    for thread in threads:
        thread.start()
    try:
        for _ in range(8):
            with run_in_child(
                lambda: np.testing.assert_array_equal(client.submit.matmul(a, b).result(), expected)
            ):
                pass
        assert all(thread.is_alive() for thread in threads)
    finally:
        stop_event.set()
        for thread in threads:
            thread.join()
    assert not failures

"""Futures with asyncio and concurrent.futures."""

import asyncio
import concurrent.futures
import gc
import queue
import threading

import numpy as np
import pytest
from daemon_process import TIMEOUT_SECONDS
from workloads import make_matmul_case, run_in_child, run_long_matmul, wait_for_job_count


def test_concurrent_futures_wait_and_as_completed(client):
    a, b, expected = make_matmul_case(8)
    blocker, future = run_long_matmul(client.submit), client.submit.matmul(a, b)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        futures = {future, pool.submit(np.matmul, a, b)}
        for finished in concurrent.futures.as_completed(futures, TIMEOUT_SECONDS):
            np.testing.assert_array_equal(finished.result(), expected)
    assert concurrent.futures.wait([blocker, future], 0.01) == ({future}, {blocker})
    with pytest.raises(concurrent.futures.TimeoutError):
        blocker.exception(0)
    threading.Timer(0.01, blocker.cancel).start()
    assert concurrent.futures.wait([blocker], TIMEOUT_SECONDS).done == {blocker}
    assert blocker.cancelled() and blocker.exception().code == "cancelled"
    assert not future.cancel() and not future.cancelled() and future.exception() is None


def test_asyncio_wait_and_wrap_future(local_client):
    a, b, expected = make_matmul_case(100)

    async def main():
        blocker, future = run_long_matmul(local_client.submit), local_client.submit.matmul(a, b)
        done, pending = await asyncio.wait(
            [blocker, future], timeout=TIMEOUT_SECONDS, return_when=asyncio.FIRST_COMPLETED
        )
        assert len(done) == len(pending) == 1
        np.testing.assert_array_equal(done.pop().result(), expected)
        asyncio.wrap_future(blocker).cancel()
        assert not (await asyncio.wait(pending, timeout=TIMEOUT_SECONDS))[1]
        return await asyncio.wrap_future(local_client.submit.matmul(a, b))

    np.testing.assert_array_equal(asyncio.run(main()), expected)


def test_callback_keeps_future_alive_also_after_fork(local_client):
    a, b, expected = make_matmul_case(200)

    def check_callbacks():
        results = queue.Queue()
        local_client.submit.matmul(a, b, solver="naive").add_done_callback(results.put)
        gc.collect(0)
        future = results.get(timeout=TIMEOUT_SECONDS)
        np.testing.assert_array_equal(future.result(), expected)
        future.add_done_callback(results.put)
        assert results.get_nowait() is future

    check_callbacks()
    with run_in_child(check_callbacks):
        check_callbacks()


def test_future_without_callbacks_is_cancelled_when_dropped(local_client):
    future = run_long_matmul(local_client.submit)
    future.add_done_callback(print)
    assert not concurrent.futures.wait([future], 0).done
    assert future.remove_done_callback(print) == 1
    del future
    wait_for_job_count(local_client, 0)

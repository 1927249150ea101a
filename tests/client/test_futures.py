"""Submitted jobs and their futures."""

import asyncio
import os
import select
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from daemon_process import TIMEOUT_SECONDS
from workloads import expect_error, make_matmul_case, run_long_matmul, wait_for_job_count


def test_results_can_be_collected_in_any_order(client):
    jobs = [make_matmul_case(3 + seed % 20, seed) for seed in range(200)] + [make_matmul_case(600)]
    futures = [client.submit.matmul(a, b) for a, b, _ in jobs]
    for future, (_, _, expected) in reversed(list(zip(futures, jobs, strict=True))):
        np.testing.assert_array_equal(future.result(), expected)
        assert future.done()
        assert future.result() is future.result()


def test_private_operands_may_change_once_submitted(client):
    a, b, expected = make_matmul_case(600)
    future = client.submit.matmul(a, b)
    a[...] = b[...] = 0
    np.testing.assert_array_equal(future.result(), expected)


def test_earlier_result_may_change_once_submitted(local_client):
    a, b, expected = make_matmul_case(100)
    operand, shared = local_client.copy(a), local_client.empty(b.shape)
    shared[...] = b
    # The second job overwrites `out` after the first, so it starts only when that is cancelled.
    out = local_client.empty((400, 400))
    blocker = run_long_matmul(local_client.submit, out=out)
    future = local_client.submit.matmul(operand, shared, out=out[:100, :100])
    operand[...] = 0
    blocker.cancel()
    blocker = None
    np.testing.assert_array_equal(future.result(), expected)


def test_report_names_the_plan(client):
    report = client.submit.matmul(*make_matmul_case(9)[:2], solver="naive").report()
    assert "naive" in report["plan"]
    assert report["device"] and report["kernel_ns"] >= 0


def test_timeout_leaves_the_job_running_until_it_is_cancelled(client):
    future = run_long_matmul(client.submit)
    with expect_error("timeout"):
        future.result(0.01)
    assert not future.done()
    assert not select.select([future], [], [], 0)[0]
    future.cancel()
    assert select.select([future], [], [], TIMEOUT_SECONDS)[0]
    for _ in range(2):
        with expect_error("cancelled"):
            future.result()


def test_cancel_after_completion_keeps_result(client):
    a, b, expected = make_matmul_case(4)
    future = client.submit.matmul(a, b)
    future.result()
    future.cancel()
    assert select.select([future], [], [], 0)[0]
    np.testing.assert_array_equal(future.result(), expected)


def test_dropping_future_cancels_job(client):
    future = run_long_matmul(client.submit)
    wait_for_job_count(client, 1)
    del future
    wait_for_job_count(client, 0)


def test_futures_can_be_awaited(client):
    jobs = [make_matmul_case(10, seed) for seed in range(5)]

    async def await_future(future):
        return await future

    async def main():
        futures = [client.submit.matmul(a, b) for a, b, _ in jobs]
        return await asyncio.gather(*map(await_future, futures + futures))

    np.testing.assert_array_equal(asyncio.run(main()), [expected for _, _, expected in jobs] * 2)


def test_awaiting_needs_no_descriptor_for_each_future(local_client):
    a, b, expected = make_matmul_case(3)

    async def main():
        await local_client.submit.matmul(a, b)
        descriptor_count = len(os.listdir("/proc/self/fd"))
        blocker = run_long_matmul(local_client.submit)
        futures = [local_client.submit.matmul(a, b) for _ in range(300)]
        tasks = [asyncio.ensure_future(future) for future in futures + [blocker] * 300]
        results = await asyncio.gather(*tasks[:300])
        assert len(os.listdir("/proc/self/fd")) < descriptor_count + 10
        tasks.pop().cancel()
        blocker.cancel()
        errors = await asyncio.gather(*tasks[300:], return_exceptions=True)
        assert {error.code for error in errors} == {"cancelled"}
        return results

    np.testing.assert_array_equal(asyncio.run(main()), [expected] * 300)


def test_several_event_loops_await_the_same_futures(local_client):
    jobs = [make_matmul_case(120, seed) for seed in range(40)]
    futures = [local_client.submit.matmul(a, b, solver="naive") for a, b, _ in jobs]

    async def collect():
        return [await asyncio.wait_for(future, TIMEOUT_SECONDS) for future in futures]

    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(lambda _: asyncio.run(collect()), range(4)):
            np.testing.assert_array_equal(results, [expected for _, _, expected in jobs])


def test_several_threads_get_one_result(client):
    future = client.submit.matmul(*make_matmul_case(200)[:2])
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda _: future.result(), range(8)))
    assert all(result is results[0] for result in results)


@pytest.mark.parametrize("keep", [True, False], ids=["kept", "dropped"])
@pytest.mark.parametrize("shared", [True, False], ids=["shared", "private"])
def test_dependent_jobs_keep_their_order(client, shared, keep):
    """Each job reads the previous job's output and overwrites that job's input."""
    buffers = [(client.empty if shared else np.empty)((150, 150), np.float32) for _ in range(2)]
    buffers[0][...] = start = make_matmul_case(150)[0]
    shift = np.roll(np.eye(150, dtype=np.float32), 1, axis=1)
    futures = []
    for step in range(10):
        futures.append(client.submit.matmul(buffers[step % 2], shift, out=buffers[1 - step % 2]))
        if not keep:
            futures.clear()
    np.testing.assert_array_equal(client.matmul(buffers[0], shift), np.roll(start, 11, axis=1))


def test_full_queue_applies_backpressure(start_daemon, transport):
    daemon = start_daemon(tcp=True, tenant="jobs = 2")
    a, b, expected = make_matmul_case(30)
    with daemon.connect(transport, token=daemon.token) as client, ThreadPoolExecutor() as pool:
        blockers = [run_long_matmul(client.submit) for _ in range(2)]
        with daemon.connect(transport, token=daemon.token, timeout=1) as other:
            other_future = run_long_matmul(other.submit)
            with expect_error("queue_full", match="jobs"):
                other.matmul(a, b)
            other_future.cancel()
        waiting = pool.submit(client.matmul, a, b)
        for blocker in blockers:
            blocker.cancel()
        np.testing.assert_array_equal(waiting.result(), expected)
        for future in [client.submit.matmul(a, b) for _ in range(50)]:
            np.testing.assert_array_equal(future.result(), expected)

"""A job that has failed on the client's side no longer writes to the caller's `out`."""

import time

import numpy as np
import pytest
from daemon_process import suspend_daemon, wait_until
from workloads import (
    check_matmul,
    expect_error,
    make_matmul_case,
    run_long_matmul,
    wait_for_job_count,
)


def test_timed_out_job_leaves_out_and_its_neighbours_intact(start_daemon):
    """The daemon is suspended, so it cannot confirm the cancellation and runs the job later."""
    daemon = start_daemon()
    a, b, expected = make_matmul_case(8)
    with daemon.connect(timeout=0.5) as client:
        outputs = client.empty((401, 400))
        out, blocked_out = outputs[400, :64].reshape(8, 8), outputs[:8, :8]
        operand = client.empty(a.shape)
        operand[...] = a
        client.matmul(operand, b, out=out)
        # This job shares the arena, and ends only after the timeout.
        blocker = run_long_matmul(client.submit, out=outputs[:400])
        adjacent_future = client.submit.matmul(operand, b, out=blocked_out)
        with suspend_daemon(daemon):
            with expect_error("timeout"):
                client.matmul(operand, b, out=out)
            out[...] = -1
            # If the futures' thread is still connecting, its handshake times out too.
            time.sleep(0.1)
        blocker.cancel()
        np.testing.assert_array_equal(adjacent_future.result(), expected)
        wait_for_job_count(client, 0)
        assert (out == -1).all()

        operand[...] = b
        np.testing.assert_array_equal(client.matmul(operand, a, out=out), b @ a)
        check_matmul(client)


@pytest.mark.parametrize("abandon_method", ["close", "drop"])
def test_abandoned_future_leaves_out_intact(start_daemon, abandon_method):
    daemon = start_daemon()
    ones = np.broadcast_to(np.float32(1), (600, 1 << 12))
    with daemon.connect(timeout=0.2) as client, daemon.connect() as observer:
        out = client.empty((600, 600))
        out[...] = 0
        futures = [client.submit.matmul(ones, ones.T, out=out, solver="naive")]
        wait_until(out.any, "the first write")
        with suspend_daemon(daemon):
            if abandon_method == "close":
                client.close()
            futures.clear()
            out[...] = -1
        # The job writes continuously, but takes a minute to complete under a sanitizer.
        time.sleep(0.3)
        client.close()
        wait_for_job_count(observer, 0)
        assert (out == -1).all()

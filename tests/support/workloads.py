"""Jobs and checks that the client's tests share."""

import contextlib
import os
import sys
import traceback

import convd
import numpy as np
import pytest
from daemon_process import wait_until


def make_matmul_case(size, seed=0):
    """Returns two matrices of small integers and their exact product."""
    a, b = np.random.default_rng(seed).integers(-4, 5, (2, size, size)).astype(np.float32)
    return a, b, a @ b


def check_matmul(client, size=5, seed=0):
    a, b, expected = make_matmul_case(size, seed)
    actual = client.matmul(a, b)
    np.testing.assert_array_equal(actual, expected)
    return actual


def run_long_matmul(operators, **options):
    """Runs or submits a matmul that takes minutes and has only a few bytes of input."""
    ones = np.broadcast_to(np.float32(1), (400, 1 << 22))
    return operators.matmul(ones, ones.T, solver="naive", **options)


def wait_for_job_count(client, count):
    wait_until(lambda: client.status()["jobs_unfinished"] == count, f"{count} unfinished jobs")


@contextlib.contextmanager
def expect_error(*codes, match=None):
    with pytest.raises(convd.Error, match=match) as failure:
        yield
    assert failure.value.code in codes, failure.value


@contextlib.contextmanager
def run_in_child(action):
    """Forks on entry, and runs `action` in the child after the block has exited."""
    read_fd, write_fd = os.pipe()
    child_pid = os.fork()
    if child_pid == 0:
        status = 1
        try:
            os.close(write_fd)
            os.read(read_fd, 1)
            action()
            status = 0
        except BaseException:
            traceback.print_exc(file=sys.__stderr__)
        finally:
            os._exit(status)
    try:
        yield
    finally:
        os.write(write_fd, b"!")
        os.close(write_fd)
        os.close(read_fd)
        status = os.waitpid(child_pid, 0)[1]
    assert status == 0, "the child failed"

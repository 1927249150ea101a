"""Fixtures for the tests of the daemon."""

import contextlib
import os
import resource
import sys

import pytest


@pytest.fixture(autouse=True)
def _scale_long_running_jobs(devices, monkeypatch):
    """Shortens long-running jobs on the emulator, where one slice would take minutes."""
    raw_client = sys.modules.get("raw_client")
    if raw_client and any("emulator" in device for device in devices):
        monkeypatch.setattr(raw_client, "long_job_term_count", 1 << 11)


@pytest.fixture
def connect_raw():
    """Returns a factory for raw clients that close after the test, with the arguments of
    `RawClient`."""
    # The module runs protoc, which the host of the GPU test bundle lacks.
    from raw_client import RawClient

    with contextlib.ExitStack() as stack:
        yield lambda *args, **identity: stack.enter_context(
            contextlib.closing(RawClient(*args, **identity))
        )


@pytest.fixture
def connect_raw_as(connect_raw):
    """Returns a function that connects as another Unix user, given `socket_mode = 0666`."""
    if os.geteuid() != 0:
        pytest.skip("only root can act as another user")

    def connect(user_id, daemon, **identity):
        daemon.directory.chmod(0o755)
        os.seteuid(user_id)
        try:
            return connect_raw(daemon, **identity)
        finally:
            os.seteuid(0)

    return connect


@pytest.fixture
def raised_descriptor_limit():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limits[1] < 8192:
        pytest.skip(f"needs 8192 descriptors, and the hard limit is {limits[1]}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)

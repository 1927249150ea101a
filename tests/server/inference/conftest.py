"""Fixtures for the tests of the HTTP endpoint."""

import contextlib

import pytest
from daemon_process import Daemon
from http_client import DTYPES, HttpClient
from http_models import publish_affine, publish_identity


@pytest.fixture(scope="session")
def http_daemon(devices):
    """Provides a daemon with the models "affine", "identity", and one for each datatype."""
    with Daemon(http=True, devices=devices) as daemon:
        daemon.affine_version = publish_affine(daemon)
        publish_identity(daemon, "identity", DTYPES)
        for datatype in DTYPES:
            publish_identity(daemon, datatype, [datatype])
        yield daemon


@pytest.fixture
def connect_http():
    """Returns a factory for clients that close after the test, with the arguments of
    `HttpClient`."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(
            contextlib.closing(HttpClient(*args, **options))
        )


@pytest.fixture
def http_client(http_daemon, connect_http):
    return connect_http(http_daemon)

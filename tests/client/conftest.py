"""Fixtures for the client tests."""

import contextlib

import pytest
from haproxy import HAProxy


@pytest.fixture(params=["local", "tcp", "tls"])
def transport(request):
    """Adds TLS, which the proxy terminates, to the transports of the client tests."""
    return request.param


@pytest.fixture
def start_proxy():
    """Returns a factory for proxies that stop after the test, with the arguments of `HAProxy`."""
    with contextlib.ExitStack() as stack:
        yield lambda *servers, **options: stack.enter_context(
            contextlib.closing(HAProxy(*servers, **options))
        ).start()

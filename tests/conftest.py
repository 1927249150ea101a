"""Options and fixtures for all the Python tests, which use the build in $CONVD_BUILD_DIR."""

import contextlib
import os
import sys

import pytest
from daemon_process import BUILD_DIR, Daemon

pytest_plugins = ["daemon_fixtures"]

sys.path.insert(0, str(BUILD_DIR / "python"))
# Multithreaded OpenBLAS deadlocks if one thread forks while another multiplies.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
# The model hub's HTTP client raises OverflowError for a timeout of over 2^31 ms.
MAX_HUB_TIMEOUT_SECONDS = 86400
if float(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > MAX_HUB_TIMEOUT_SECONDS:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(MAX_HUB_TIMEOUT_SECONDS)
# Tests must not connect to the user's own daemon.
for variable in ("CONVD_URL", "CONVD_TOKEN"):
    os.environ.pop(variable, None)


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the long tests")
    parser.addoption(
        "--device",
        action="append",
        help="a device for the tests' daemons, such as emulator or cuda:0 (default: cpu)",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "full: long, or needs a download; runs only with --full")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("full") and not config.getoption("--full"):
            item.add_marker(pytest.mark.skip(reason="runs only with --full"))


@pytest.fixture(scope="session")
def build_dir():
    return BUILD_DIR


@pytest.fixture(scope="session")
def devices(pytestconfig):
    return pytestconfig.getoption("--device") or ["cpu"]


@pytest.fixture(scope="session")
def daemon(devices):
    """Provides one daemon, with both endpoints, to the tests that do not change its state."""
    with Daemon(tcp=True, devices=devices) as shared_daemon:
        yield shared_daemon


@pytest.fixture
def start_daemon(devices):
    """Returns a factory for daemons that stop after the test, with the arguments of `Daemon`."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(
            Daemon(*args, **{"devices": devices, **options})
        )


@pytest.fixture(params=["local", "tcp"])
def transport(request):
    return request.param


@pytest.fixture
def client(daemon, transport):
    """Provides a client of the shared daemon; the test runs once for each transport."""
    with daemon.connect(transport) as connected_client:
        yield connected_client


@pytest.fixture
def local_client(daemon):
    with daemon.connect() as connected_client:
        yield connected_client

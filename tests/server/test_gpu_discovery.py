"""A daemon with no `--device` must not serve on the CPU when a GPU fails to open.

Each daemon runs in a mount namespace with its own /dev, and the emulator is its CUDA plug-in.
"""

import shutil
import subprocess

import pytest
from daemon_process import BUILD_DIR, TIMEOUT_SECONDS, Daemon
from raw_client import NEEDS_EMULATOR

EMULATOR = BUILD_DIR / "lib/libconvd_emulator.so"
pytestmark = pytest.mark.skipif(
    subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode != 0,
    reason="needs a mount namespace",
)


@pytest.fixture
def create_daemon(tmp_path):
    """Returns a factory for daemons that are not started. `plugin` is a file's content or None."""

    def create(driver_file, plugin, *args, **env):
        for directory in ("bin", "lib", "dev"):
            (tmp_path / directory).mkdir()
        for name in (driver_file, "null"):
            (tmp_path / "dev" / name).touch()
        if plugin is not None:
            for family in ("cuda", "hip"):
                (tmp_path / f"lib/libconvd_{family}.so").write_bytes(plugin)
        script = 'mount --bind "$0" /dev && exec "$@"'
        wrapper = ["unshare", "--mount", "sh", "-c", script, tmp_path / "dev"]
        daemon = Daemon(*args, devices=(), env=env, wrapper=wrapper)
        daemon.command[len(wrapper)] = shutil.copy(BUILD_DIR / "bin/convd", tmp_path / "bin")
        return daemon

    return create


def get_startup_error(daemon):
    try:
        process = subprocess.run(
            daemon.command, env=daemon.env, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
        )
    finally:
        shutil.rmtree(daemon.directory)
    assert process.returncode == 1 and "--device cpu" in process.stderr
    return process.stderr


def get_first_device(daemon):
    with daemon, daemon.connect() as client:
        return client.status()["devices"][0]["name"]


@pytest.mark.parametrize("driver_file", ["nvidiactl", "kfd"])
def test_runtime_load_failure_is_fatal(create_daemon, driver_file):
    error = get_startup_error(create_daemon(driver_file, b"not a shared library"))
    assert f"/dev/{driver_file} exists, but" in error


@NEEDS_EMULATOR
@pytest.mark.parametrize("driver_file", ["nvidiactl", "dxg"])
def test_gpu_open_failure_is_fatal(create_daemon, driver_file):
    daemon = create_daemon(driver_file, EMULATOR.read_bytes(), CONVD_EMULATOR="no_such_setting=1")
    assert "cuda:0 failed while opening" in get_startup_error(daemon)


@NEEDS_EMULATOR
def test_working_gpu_is_used(create_daemon):
    assert get_first_device(create_daemon("nvidiactl", EMULATOR.read_bytes())) == "cuda:0"


@pytest.mark.parametrize(
    ("driver_file", "plugin", "args", "env"),
    [
        pytest.param("unrelated", b"", [], {}, id="no driver"),
        pytest.param("nvidiactl", None, [], {}, id="no plug-in"),
        pytest.param("dxg", b"", [], {}, id="another vendor in WSL"),
        pytest.param("nvidiactl", b"", [], {"CUDA_VISIBLE_DEVICES": ""}, id="hidden"),
        pytest.param("nvidiactl", b"", ["--device", "cpu"], {}, id="cpu requested"),
    ],
)
def test_cpu_is_used_when_no_gpu_is_expected(create_daemon, driver_file, plugin, args, env):
    assert get_first_device(create_daemon(driver_file, plugin, *args, **env)) == "cpu"

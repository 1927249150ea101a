"""Tests the daemon on emulated GPUs: load balancing and device failures."""

import collections
import subprocess

import convd
import numpy as np
import pytest
import reference
from daemon_process import BUILD_DIR, TIMEOUT_SECONDS

pytestmark = pytest.mark.skipif(
    not (BUILD_DIR / "lib/libconvd_emulator.so").exists(), reason="the emulator was not built"
)

RANDOM = np.random.default_rng(1)
X = RANDOM.standard_normal((1, 16, 24, 24), np.float32)
W = RANDOM.standard_normal((32, 16, 3, 3), np.float32)


def test_two_gpus_share_load_with_one_filter(start_daemon):
    with start_daemon(devices=["emulator", "emulator"]).connect() as client:
        weights = client.upload(W)
        first = client.conv(X, weights)
        reference.assert_matches(first, "conv", X, W)
        futures = [client.submit.conv(X, weights) for _ in range(100)]
        jobs = collections.Counter(future.report()["device"] for future in futures)
        assert len(jobs) == 2
        assert all(40 <= count <= 60 for count in jobs.values()), jobs
        assert all(np.array_equal(future.result(), first) for future in futures)


def test_resident_result_moves_between_gpu_and_cpu(start_daemon):
    with start_daemon(devices=["cpu", "emulator"]).connect() as client:
        for producer, consumer in [("cpu", "emulator"), ("emulator", "cpu")]:
            x = client.copy(X, resident=True, device=producer)
            reference.assert_matches(client.conv(x, W, device=consumer), "conv", X, W)


def test_failed_launch_fails_only_its_job(start_daemon):
    daemon = start_daemon(devices=["emulator"], env={"CONVD_EMULATOR": "fail_launch=1"})
    with daemon.connect() as client:
        with pytest.raises(convd.Error, match="emulator failed while launching"):
            client.conv(X, W)
        reference.assert_matches(client.conv(X, W), "conv", X, W)


def test_lost_gpu_fails_job_and_stops_daemon(start_daemon):
    daemon = start_daemon(devices=["emulator"], env={"CONVD_EMULATOR": "lose_device=1"})
    with daemon.connect() as client, pytest.raises(convd.Error) as failure:
        client.conv(X, W)
    assert failure.value.code == "device_lost"
    assert daemon.process.wait(TIMEOUT_SECONDS) > 0
    assert "emulator was lost" in daemon.read_log()


def test_job_larger_than_gpu_memory_is_partitioned(start_daemon):
    daemon = start_daemon(
        devices=["emulator"],
        env={"CONVD_EMULATOR": "memory_mib=1"},
        config="[defaults]\nmemory = 64M",
    )
    x, w = RANDOM.standard_normal((12, 2, 80, 80), np.float32), W[:2, :2]
    with daemon.connect() as client:
        reference.assert_matches(client.conv(x, w), "conv", x, w)


def test_emulator_is_not_a_default_device(start_daemon):
    with start_daemon(devices=[]).connect() as client:
        assert not any("emulator" in device["name"] for device in client.status()["devices"])


@pytest.mark.parametrize("name", ["cuda:93", "hip:93"])
def test_error_names_missing_requested_gpu(tmp_path, name):
    command = [BUILD_DIR / "bin/convd", "--listen", f"ipc://{tmp_path}/s", "--device", name]
    process = subprocess.run(
        [*command, "--cache-dir", tmp_path], capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )
    assert process.returncode > 0
    assert f"{name} is not available" in process.stderr

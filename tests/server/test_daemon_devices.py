"""Multiple devices and device failures, on emulated GPUs."""

import pytest
from daemon_process import TIMEOUT_SECONDS
from raw_client import (
    NEEDS_EMULATOR,
    RequestError,
    get_error_code,
    make_copy_job,
    make_inline_operand,
    make_long_running_job,
    make_matmul_job,
    make_slow_job,
)

pytestmark = NEEDS_EMULATOR


def test_job_is_assigned_to_idle_device(start_daemon, connect_raw):
    devices = ["emulator:0", "emulator:1"]
    daemon = start_daemon(devices=devices)
    client = connect_raw(daemon)
    for busy_device, idle_device in (devices, reversed(devices)):
        client.call(
            submit={**make_slow_job(512, id=1), "options": {"plan": "naive", "device": busy_device}}
        )
        assert (
            client.call(run=make_slow_job(4, 64, report=True)).results[0].report.device
            == idle_device
        )
        client.call(cancel={"job": 1, "discard": True})


def test_tensor_is_usable_on_every_device(start_daemon, connect_raw):
    devices = ["cpu", "emulator:0", "emulator:1"]
    client = connect_raw(start_daemon(devices=devices))
    tensor = client.upload([[1]])
    for job, device in enumerate(devices * 2, 1):
        fields = {"id": job, "resident": True, "options": {"device": device}}
        tensor = client.call(
            submit=make_matmul_job({"tensor": tensor}, make_inline_operand([[2]]), **fields)
        ).tensor.tensor
    assert client.download(tensor).tolist() == [[64]]


def test_equal_tensors_on_different_devices_share_name(start_daemon, connect_raw):
    client = connect_raw(start_daemon(devices=["cpu", "emulator"]))
    for device in client.call(hello={}).welcome.devices:
        job = make_copy_job(make_inline_operand([1, 2]), resident=True, options={"device": device})
        tensor = client.call(run=job).results[0].out.tensor
        client.call(publish={"tensor": tensor, "name": "w", "exclusive": True})


def test_failed_launch_fails_one_job(start_daemon, connect_raw):
    client = connect_raw(
        start_daemon(devices=["emulator"], env={"CONVD_EMULATOR": "fail_launch=1"})
    )
    with pytest.raises(RequestError, match="device_failed"):
        client.assert_serving()
    client.assert_serving()


def test_lost_device_fails_only_its_jobs_and_stops_daemon(start_daemon, connect_raw):
    daemon = start_daemon(devices=["cpu", "emulator"], env={"CONVD_EMULATOR": "lose_device=1"})
    other_client, client = connect_raw(daemon), connect_raw(daemon)
    other_client.call(
        submit={**make_long_running_job(id=1), "options": {"plan": "naive", "device": "cpu"}}
    )
    gpu = client.call(hello={}).welcome.devices[1]
    with pytest.raises(RequestError, match="device_lost"):
        client.run(
            make_matmul_job(
                make_inline_operand([[1]]), make_inline_operand([[1]]), options={"device": gpu}
            )
        )
    with pytest.raises(RequestError, match="unavailable"):
        client.run(
            make_matmul_job(
                make_inline_operand([[1]]), make_inline_operand([[1]]), options={"device": "cpu"}
            )
        )
    # The CPU job is still running, so only the cancellation ends it.
    other_client.call(cancel={"job": 1})
    assert get_error_code(other_client.collect(1)[1]) == "cancelled"
    assert daemon.process.wait(TIMEOUT_SECONDS) == 1
    assert "a device is lost" in daemon.read_log()

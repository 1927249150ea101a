"""explain, bench and tune requests that convctl never sends."""

import pytest
from daemon_process import wait_until
from raw_client import (
    RequestError,
    make_long_running_job,
    make_matmul_job,
    make_ones_operand,
    pb,
    wait_for_status,
)

JOB = {
    "a": {"dtype": pb.DTYPE_F32, "shape": [2, 16, 12, 12]},
    "b": {"dtype": pb.DTYPE_F32, "shape": [16, 4, 3, 3]},
    "groups": 4,
}


@pytest.mark.parametrize("call", ["explain", "bench", "tune"])
def test_invalid_tuning_request_is_rejected(daemon, connect_raw, call):
    client = connect_raw(daemon)
    for request, expected_message in [
        ({}, "no job"),
        ({"job": {**JOB, "groups": 3}}, "groups"),
        ({"job": JOB, "budget_ms": 10_001}, "the limit is 10000"),
    ]:
        with pytest.raises(RequestError, match=f"invalid_argument.*{expected_message}"):
            client.call(**{call: request})


def test_operands_with_any_strides_are_measured(daemon, connect_raw):
    reversed_operand = {"dtype": pb.DTYPE_F32, "shape": [300, 70], "strides": [-140, -2]}
    for resident in (False, True):
        request = {
            "job": make_matmul_job(make_ones_operand(5, 300), reversed_operand),
            "resident_b": resident,
            "budget_ms": 1,
        }
        (plan,) = connect_raw(daemon).call(bench=request).plans
        assert plan.measured_ns > 0


def test_abandoned_tuning_requests_leak_no_resources(start_daemon, connect_raw):
    """Each request abandons the previous one, in whichever phase it has reached."""
    daemon = start_daemon()
    observer, client = connect_raw(daemon), connect_raw(daemon)
    client.assert_serving()
    before = observer.get_status()["client_bytes"]
    for index in range(300):
        client.send(**{("explain", "bench", "tune")[index % 3]: {"job": JOB, "budget_ms": 10_000}})
    client.close()
    wait_until(lambda: observer.get_status()["client_bytes"] <= before, "their memory")
    wait_until(lambda: observer.get_status()["tenants"][0]["jobs"] == 0, "their jobs")
    assert observer.call(explain={"job": JOB}).plans


def test_measurement_counts_against_job_limit(start_daemon, connect_raw):
    daemon = start_daemon(tcp=True, tenant="jobs = 1")
    connect_raw(daemon, "tcp").send(bench={"job": make_long_running_job()})
    client = connect_raw(daemon, "tcp")
    wait_for_status(client, jobs_unfinished=1)
    with pytest.raises(RequestError, match="queue_full"):
        client.call(explain={"job": JOB})
    daemon.kill()

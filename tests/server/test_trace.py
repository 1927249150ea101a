"""`convctl trace` and the trace request."""

import collections
import itertools
import json
import signal
import subprocess

import pytest
from convctl_runner import CONVCTL_PATH, Convctl
from daemon_process import TIMEOUT_SECONDS, wait_until
from raw_client import (
    NEEDS_EMULATOR,
    RequestError,
    make_inline_operand,
    make_long_running_job,
    make_matmul_job,
    make_slow_job,
)

ALICE_TOKEN = "alice-0123456789abcdef"
ALICE_CONFIG = f"[tenant alice]\ntoken = {ALICE_TOKEN}"


def collect_events(client, last=False):
    return json.loads(client.call(trace={"last": last}).trace_json)


def filter_by_phase(events, phase):
    return [event for event in events if event["ph"] == phase]


def to_nanoseconds(microseconds):
    return round(microseconds * 1000)


def start_recording(daemon, path):
    command = [CONVCTL_PATH, "trace", "--url", daemon.url, "--duration", "600", "-o", path]
    recorder = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    assert "Recording" in recorder.stderr.readline()
    return recorder


@pytest.mark.parametrize("device", ["cpu", pytest.param("emulator", marks=NEEDS_EMULATOR)])
def test_trace_contains_every_job_on_named_streams(start_daemon, connect_raw, tmp_path, device):
    daemon = start_daemon(devices=[device])
    client = connect_raw(daemon, token=daemon.token)
    client.assert_serving()
    with start_recording(daemon, tmp_path / "trace.json") as recorder:
        try:
            for job in range(1, 21):
                client.call(submit=make_slow_job(16, 4096 if device == "cpu" else 16, id=job))
            client.collect(*range(1, 21))
            client.assert_serving()
        finally:
            recorder.send_signal(signal.SIGINT)
        assert recorder.wait(TIMEOUT_SECONDS) == 0
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]

    begins = {event["args"]["job"]: event for event in filter_by_phase(events, "b")}
    ends = {event["id2"]["local"]: event["ts"] for event in filter_by_phase(events, "e")}
    assert len(begins) == len(ends) == 21
    assert {
        (job["name"], job["args"]["outcome"], job["args"]["device"]) for job in begins.values()
    } == {("test matmul", "ok", device)}
    names = {event["tid"]: event["args"]["name"] for event in filter_by_phase(events, "M")}
    streams = collections.defaultdict(list)
    for time_slice in filter_by_phase(events, "X"):
        job = begins[time_slice["args"]["job"]]
        span = (
            to_nanoseconds(time_slice["ts"]),
            to_nanoseconds(time_slice["ts"]) + to_nanoseconds(time_slice["dur"]),
        )
        assert (
            to_nanoseconds(job["ts"])
            <= span[0]
            <= span[1]
            <= to_nanoseconds(ends[job["id2"]["local"]])
        )
        assert names[time_slice["pid"]] == device
        streams[names[time_slice["tid"]]].append(span)
    assert {
        time_slice["args"]["job"] for time_slice in filter_by_phase(events, "X")
    } == begins.keys()
    for spans in streams.values():
        assert all(first[1] <= second[0] for first, second in itertools.pairwise(spans))


def test_trace_contains_unfinished_job(start_daemon, connect_raw):
    daemon = start_daemon()
    client = connect_raw(daemon)
    client.call(submit=make_long_running_job(id=1))
    wait_until(
        lambda: filter_by_phase(collect_events(client), "X"), "a time slice of the running job"
    )
    (job,) = filter_by_phase(collect_events(client, last=True), "b")
    assert (job["ts"], job["args"]["outcome"], job["args"]["plan"]) == (0, "unfinished", "naive")


def test_tenant_traces_only_its_own_jobs(start_daemon, connect_raw):
    daemon = start_daemon(config=ALICE_CONFIG)
    alice, other, administrator = (
        connect_raw(daemon, token=ALICE_TOKEN),
        connect_raw(daemon, token=daemon.token),
        connect_raw(daemon),
    )
    collect_events(other)
    collect_events(administrator)
    alice.run(make_slow_job(4, 64))
    other.run(make_slow_job(4, 64))
    alice.call(submit=make_long_running_job(id=1))

    def get_event_names(client):
        return {event["name"] for event in collect_events(client, last=True)}

    assert get_event_names(other) == {"test matmul"}
    assert get_event_names(administrator) == {"test matmul", "alice matmul"}


def test_trace_buffer_is_bounded_and_counts_dropped_events(start_daemon, connect_raw):
    daemon = start_daemon(devices=["cpu"])
    tracer, client, job_count = connect_raw(daemon), connect_raw(daemon), 9000
    collect_events(tracer)
    job = make_matmul_job(make_inline_operand([[1]]), make_inline_operand([[1]]))
    for _ in range(job_count // 100):
        client.socket.sendall(b"".join(client.encode_frame(run=job) for _ in range(100)))
        for _ in range(100):
            client.receive()
    reply = tracer.call(trace={})
    events = json.loads(reply.trace_json)
    assert len(reply.trace_json) <= 2 << 20
    assert reply.trace_dropped > 0
    assert (
        len(filter_by_phase(events, "b")) + len(filter_by_phase(events, "X")) + reply.trace_dropped
        == 2 * job_count
    )

    client.assert_serving()
    assert len(filter_by_phase(collect_events(tracer), "b")) == 1


def test_trace_count_is_limited_and_freed_on_disconnect(start_daemon, connect_raw):
    daemon = start_daemon()
    *tracers, extra_client = (connect_raw(daemon) for _ in range(5))
    for tracer in tracers:
        collect_events(tracer)
    with pytest.raises(RequestError, match=r"quota_exceeded.*4 traces"):
        collect_events(extra_client)
    collect_events(tracers[0], last=True)
    collect_events(extra_client, last=True)
    for tracer in tracers[1:]:
        tracer.close()
    wait_until(lambda: extra_client.get_status()["client_bytes"] == 0)


def test_trace_is_valid_json_if_daemon_dies(start_daemon, tmp_path):
    daemon = start_daemon()
    with start_recording(daemon, tmp_path / "trace.json") as recorder:
        daemon.kill()
        assert recorder.wait(TIMEOUT_SECONDS) == 1
        assert "the trace ends early" in recorder.stderr.read()
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]


def test_trace_writes_to_stdout_and_reports_output_errors(daemon, transport, tmp_path):
    convctl = Convctl(tmp_path, daemon, transport)
    assert json.loads(convctl("trace --duration 20ms -o -"))["traceEvents"]
    assert "cannot write" in convctl.expect_failure("trace -o missing/trace.json")
    assert "No space" in convctl.expect_failure("trace --duration 20ms -o /dev/full")
    assert "usage" in convctl.expect_failure("trace", status=2)

"""The metrics, and the HTTP endpoint that serves them."""

import contextlib
import os
import re
import socket
import subprocess
import time
from pathlib import Path

import pytest
from daemon_process import BUILD_DIR, ROOT, TIMEOUT_SECONDS, find_free_port, wait_until
from metrics_client import METRICS_TOKEN, MetricsSnapshot, fetch_http, start_daemon_with_metrics
from raw_client import (
    RequestError,
    is_sanitized,
    make_inline_operand,
    make_long_running_job,
    make_matmul_job,
    make_slow_job,
    read_process_status,
    reload_config,
)

ALICE_TOKEN = "alice-0123456789abcdef"


@pytest.mark.parametrize("overridden", [False, True])
def test_metrics_port_is_closed_unless_configured(start_daemon, overridden):
    config = f"[daemon]\nmetrics = 127.0.0.1:{find_free_port()}"
    daemon = start_daemon("--metrics", "off", config=config) if overridden else start_daemon()
    descriptor_targets = set()
    for path in Path(f"/proc/{daemon.pid}/fd").iterdir():
        # The connection that probed the daemon at startup may be closing.
        with contextlib.suppress(FileNotFoundError):
            descriptor_targets.add(os.readlink(path))
    assert any(link.startswith("socket:") for link in descriptor_targets)
    for line in Path("/proc/net/tcp").read_text().splitlines()[1:]:
        assert f"socket:[{line.split()[9]}]" not in descriptor_targets


def test_jobs_queues_and_refusals_are_counted_by_tenant(start_daemon, connect_raw):
    daemon = start_daemon_with_metrics(
        start_daemon,
        "threads = 1",
        f"[tenant alice]\ntoken = {ALICE_TOKEN}\njobs = 5\nmemory = 64M",
        devices=["cpu"],
    )
    alice, other = connect_raw(daemon, token=ALICE_TOKEN), connect_raw(daemon, token=daemon.token)
    for _ in range(3):
        alice.run(make_slow_job())
    other.assert_serving()
    for job in range(1, 6):
        alice.call(submit=make_long_running_job(id=job))
    for client, job, code in [
        (alice, make_long_running_job(id=6), "queue_full"),
        (
            other,
            make_matmul_job(make_inline_operand([[1, 2]]), make_inline_operand([[1, 2]]), id=1),
            "invalid_argument",
        ),
        (other, {**make_slow_job(id=1), "options": {"plan": "fft"}}, "unsupported"),
        (connect_raw(daemon, token="a-token-of-nobody's"), make_slow_job(id=1), "unauthenticated"),
    ]:
        with pytest.raises(RequestError, match=code):
            client.call(submit=job)
    alice.call(cancel={"job": 5, "discard": True})

    metrics, alice_labels = MetricsSnapshot(daemon), {"device": "cpu", "tenant": "alice"}
    assert metrics("jobs_done_total", **alice_labels) == 3
    assert metrics("jobs_done_total") == 4 == other.get_status()["jobs_done"]
    assert (metrics("jobs_running", **alice_labels), metrics("jobs_queued", **alice_labels)) == (
        2,
        2,
    )
    assert (
        metrics("tenant_jobs", tenant="alice"),
        metrics("tenant_jobs_limit", tenant="alice"),
    ) == (
        4,
        5,
    )
    assert 4 << 20 < metrics("tenant_memory_bytes", tenant="alice") < 64 << 20
    assert metrics("tenant_memory_limit_bytes", tenant="alice") == 64 << 20
    assert metrics("jobs_failed_total", code="cancelled", **alice_labels) == 1
    assert metrics("jobs_failed_total", code="unsupported", device=None, tenant="test") == 1
    assert metrics("refusals_total", code="queue_full", tenant="alice") == 1
    assert metrics("refusals_total", code="invalid_argument", tenant="test") == 1
    assert metrics("refusals_total", code="unauthenticated", tenant=None) == 1
    assert metrics("refusals_total") == 3
    assert metrics("device_backlog_seconds") > 1

    # Device time is charged while a job runs, even if no other job competes.
    before = metrics("job_device_seconds_total", **alice_labels)
    wait_until(
        lambda: MetricsSnapshot(daemon)("job_device_seconds_total", **alice_labels) > before + 0.01
    )


def test_histograms_match_job_reports(start_daemon, connect_raw):
    daemon = start_daemon_with_metrics(start_daemon, devices=["cpu"])
    client = connect_raw(daemon)
    start_time = time.monotonic()
    report = client.call(run=make_slow_job(64, report=True)).results[0].report
    elapsed = time.monotonic() - start_time

    metrics = MetricsSnapshot(daemon)
    seconds = metrics("job_duration_seconds_sum")
    assert report.kernel_ns / 1e9 <= seconds <= elapsed
    assert metrics("job_wait_seconds_sum") == pytest.approx(report.queue_ns / 1e9)
    assert metrics("job_duration_seconds_count") == 1
    for bound in re.findall(r'le="(.*?)"', metrics.text):
        assert metrics("job_duration_seconds_bucket", le=bound) == (seconds <= float(bound))


def test_tenant_labels_require_metrics_token(start_daemon, connect_raw):
    daemon = start_daemon_with_metrics(
        start_daemon, sections=f"[tenant alice]\ntoken = {ALICE_TOKEN}"
    )
    connect_raw(daemon, token=ALICE_TOKEN).assert_serving()
    assert MetricsSnapshot(daemon).get_tenants() == {"alice"}
    public_metrics = MetricsSnapshot(daemon, token=None)
    assert "alice" not in public_metrics.text and "tenant=" not in public_metrics.text
    assert public_metrics("jobs_done_total") == 1
    for token in (ALICE_TOKEN, METRICS_TOKEN[:-1], METRICS_TOKEN + "x"):
        assert fetch_http(daemon.metrics_port, "/metrics", token)[0] == 401

    reload_config(daemon, "")
    for token in (METRICS_TOKEN, " "):
        assert fetch_http(daemon.metrics_port, "/metrics", token)[0] == 401


def test_labels_are_bounded_and_no_count_is_lost(start_daemon, connect_raw):
    daemon = start_daemon_with_metrics(start_daemon)
    for user in range(70):
        connect_raw(daemon, tenant=f"uid:{5000 + user}").assert_serving()
    first = MetricsSnapshot(daemon)
    assert len(first.get_tenants()) == 64
    assert (first("jobs_done_total"), first("jobs_done_total", tenant=None)) == (70, 6)
    connect_raw(daemon, token=daemon.token).assert_serving()
    assert MetricsSnapshot(daemon).get_tenants() == first.get_tenants()


def test_docs_and_alerts_name_existing_metrics(start_daemon):
    families = set(
        re.findall(r"# TYPE (\w+)", MetricsSnapshot(start_daemon_with_metrics(start_daemon)).text)
    )
    assert set(re.findall(r"`(convd_\w+)`", (ROOT / "docs/monitoring.md").read_text())) == families
    alerts = (ROOT / "deploy/prometheus/alerts.yml").read_text()
    assert {name.removesuffix("_bucket") for name in re.findall(r"convd_\w+", alerts)} <= families


def test_http_endpoint_handles_other_paths_and_methods(start_daemon):
    port = start_daemon_with_metrics(start_daemon).metrics_port
    assert fetch_http(port, "/")[0] == 404
    assert fetch_http(port, "/metrics", method="POST")[0] == 405
    assert fetch_http(port, "/healthz", method="HEAD") == (200, "")
    assert fetch_http(port, "/healthz?from=probe") == (200, "ok\n")


def test_slow_scrapers_do_not_block_daemon(start_daemon, connect_raw):
    daemon = start_daemon_with_metrics(start_daemon)
    for user in range(64):
        connect_raw(daemon, tenant=f"uid:{5000 + user}").get_status()
    request = f"GET /metrics HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {METRICS_TOKEN}\r\n\r\n"
    with contextlib.ExitStack() as stack:
        for sent in ["", request[:20], request] * 5:
            scraper = stack.enter_context(socket.socket())
            scraper.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
            scraper.connect(("127.0.0.1", daemon.metrics_port))
            scraper.sendall(sent.encode())
        connect_raw(daemon).assert_serving()
        assert MetricsSnapshot(daemon)("jobs_done_total") == 1
        assert daemon.stop() == 0


def test_idle_daemon_with_metrics_does_not_wake(start_daemon, connect_raw):
    daemon = start_daemon_with_metrics(start_daemon)
    if is_sanitized(daemon.pid):
        pytest.skip("a sanitizer's own thread wakes")
    connect_raw(daemon).run(make_slow_job())
    MetricsSnapshot(daemon)

    def count_wakeups():
        threads = os.listdir(f"/proc/{daemon.pid}/task")
        return [read_process_status(thread, "voluntary_ctxt_switches") for thread in threads]

    def has_no_wakeups():
        before = count_wakeups()
        time.sleep(1.2)
        return count_wakeups() == before

    wait_until(has_no_wakeups, "the daemon to sleep")


@pytest.mark.parametrize(
    ("settings", "mode", "expected_message"),
    [
        ("metrics = 9410", 0o600, "such as 127.0.0.1:9410"),
        ("metrics = http://127.0.0.1:9410", 0o600, "such as 127.0.0.1:9410"),
        (f"metrics = *:9410\nmetrics_token = {METRICS_TOKEN}", 0o600, "trusted_network"),
        (f"metrics_token = {METRICS_TOKEN}", 0o644, "every user can read"),
    ],
)
def test_invalid_metrics_setting_is_reported(tmp_path, settings, mode, expected_message):
    (tmp_path / "ini").write_text(f"[daemon]\n{settings}\n")
    (tmp_path / "ini").chmod(mode)
    command = [BUILD_DIR / "bin/convd", "--check", "--config", tmp_path / "ini"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    assert process.returncode == 1 and expected_message in process.stderr


def test_metrics_port_in_use_is_reported(start_daemon):
    port = find_free_port()
    with (
        socket.create_server(("127.0.0.1", port)),
        pytest.raises(AssertionError, match=f"cannot serve metrics on localhost:{port}.*in use"),
    ):
        start_daemon("--metrics", f"localhost:{port}")

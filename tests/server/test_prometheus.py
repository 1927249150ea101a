"""Runs Prometheus and promtool with the files in deploy/prometheus."""

import json
import shutil
import subprocess
import urllib.parse
from pathlib import Path

import pytest
from daemon_process import BUILD_DIR, ROOT, find_free_port, wait_until
from doc_examples import get_command_output, read_code_blocks
from metrics_client import METRICS_TOKEN, MetricsSnapshot, fetch_http, start_daemon_with_metrics
from raw_client import NEEDS_EMULATOR, RequestError, make_slow_job

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def tools_directory():
    return Path(
        get_command_output(ROOT / "tests/unpack-prometheus.sh", BUILD_DIR / "prometheus").strip()
    )


def test_every_alert_passes_its_rule_test(tools_directory):
    tests = Path(__file__).with_name("alerts_test.yml")
    get_command_output(tools_directory / "promtool", "test", "rules", tests)
    for line in (ROOT / "deploy/prometheus/alerts.yml").read_text().splitlines():
        if "- alert:" in line:
            assert f"alertname: {line.split()[-1]}\n" in tests.read_text()


@NEEDS_EMULATOR
def test_promtool_accepts_the_metrics(tools_directory, start_daemon, connect_raw):
    daemon = start_daemon_with_metrics(start_daemon, devices=["cpu", "emulator", "emulator"])
    client = connect_raw(daemon)
    client.assert_serving()
    with pytest.raises(RequestError):
        client.run({**make_slow_job(), "options": {"plan": "fft"}})
    for token in (METRICS_TOKEN, None):
        scrape = MetricsSnapshot(daemon, token)
        get_command_output(tools_directory / "promtool", "check", "metrics", input=scrape.text)
        assert len({(name, str(labels)) for name, labels, _ in scrape.samples}) == len(
            scrape.samples
        )


@NEEDS_EMULATOR
def test_prometheus_scrapes_and_alerts(tools_directory, start_daemon, connect_raw, tmp_path):
    daemon = start_daemon_with_metrics(
        start_daemon,
        "stuck_seconds = 1",
        devices=["cpu", "emulator"],
        env={"CONVD_EMULATOR": "paused=1"},
    )
    shutil.copytree(ROOT / "deploy/prometheus", tmp_path, dirs_exist_ok=True)
    (tmp_path / "metrics-token").write_text(METRICS_TOKEN + "\n")
    config = tmp_path / "prometheus.yml"
    get_command_output(tools_directory / "promtool", "check", "config", config)
    fast_config = config.read_text().replace("9410", str(daemon.metrics_port)).replace("15s", "1s")
    config.write_text("global: {evaluation_interval: 1s}\n" + fast_config)
    port = find_free_port()

    def query(expression):
        try:
            status, body = fetch_http(
                port, "/api/v1/query?" + urllib.parse.urlencode({"query": expression})
            )
        except ConnectionRefusedError:
            return []
        return json.loads(body)["data"]["result"] if status == 200 else []

    def load_and_query(expression):
        client.run({**make_slow_job(), "options": {"device": "cpu"}})
        return query(expression)

    command = [
        tools_directory / "prometheus",
        "--config.file",
        config,
        f"--web.listen-address=127.0.0.1:{port}",
    ]
    with subprocess.Popen(command, cwd=tmp_path) as prometheus:
        try:
            client = connect_raw(daemon, token=daemon.token)
            client.call(submit={**make_slow_job(1, 1, id=1), "options": {"device": "emulator"}})
            for example in read_code_blocks("monitoring.md", "promql")[0].split("\n\n"):
                wait_until(lambda example=example: load_and_query(example), example)
            wait_until(lambda: query('convd_jobs_done_total{tenant="test", device="cpu"} > 0'))
            (alert,) = wait_until(lambda: query('ALERTS{alertstate="firing"}'), "an alert")
            expected = {"alertname": "ConvdDeviceUnhealthy", "device": "emulator", "state": "stuck"}
            assert expected.items() <= alert["metric"].items()
        finally:
            prometheus.kill()
            daemon.kill()

"""An HTTP client for the daemon's metrics and health endpoints."""

import http.client
import re

from daemon_process import TIMEOUT_SECONDS, find_free_port

METRICS_TOKEN = "only-the-scraper-knows"


def start_daemon_with_metrics(start_daemon, settings="", sections="", args=(), **options):
    """Starts a daemon that serves metrics, and stores the port in its `metrics_port`."""
    port = find_free_port()
    config = f"[daemon]\nmetrics = 127.0.0.1:{port}\nmetrics_token = {METRICS_TOKEN}\n"
    daemon = start_daemon(*args, config=f"{config}{settings}\n{sections}", **options)
    daemon.metrics_port = port
    return daemon


def fetch_http(port, path, token=None, method="GET"):
    """Returns the response's status code and body."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_SECONDS)
    try:
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


class MetricsSnapshot:
    """The samples of one scrape of /metrics."""

    def __init__(self, daemon, token=METRICS_TOKEN):
        status, self.text = fetch_http(daemon.metrics_port, "/metrics", token)
        assert status == 200, self.text
        self.samples = [
            (name, dict(re.findall(r'(\w+)="(.*?)"', labels)), float(value))
            for name, labels, value in re.findall(r"^convd_(\w+)(.*) (\S+)$", self.text, re.M)
        ]

    def __call__(self, metric_name, **labels):
        """Returns the sum of the samples that match `metric_name` and `labels`; at least one
        must."""
        values = [
            value
            for name, sample_labels, value in self.samples
            if name == metric_name
            and all(sample_labels.get(key) == text for key, text in labels.items())
        ]
        assert values, f"no {metric_name} with {labels}"
        return sum(values)

    def get_tenants(self):
        return {labels["tenant"] for _, labels, _ in self.samples if "tenant" in labels}

"""Tests the HTTP endpoint's authentication, limits, timeouts, cancellation and TLS."""

import concurrent.futures
import contextlib
import http.client
import os
import select
import signal
import ssl
import subprocess

import numpy as np
import pytest
from daemon_process import ROOT, TIMEOUT_SECONDS, find_free_port, suspend_daemon, wait_until
from graph_builder import GraphBuilder, assert_close, make_graph_job
from haproxy import HAProxy
from http_client import Response, encode_request, open_socket
from http_models import publish_affine, publish_matrix_power
from metrics_client import MetricsSnapshot, start_daemon_with_metrics
from raw_client import decode_array, read_until_closed

X = np.arange(6, dtype=np.float32).reshape(2, 3)
LONG_RUN_INPUTS = {"x": np.zeros((3072, 1), np.float32)}
INFER_PATH = "/v2/models/affine/infer"
MIB = 1 << 20
OTHER_TOKEN = "the-other-tenants-token"
OTHER_TENANT = f"[tenant other]\ntoken = {OTHER_TOKEN}\n"


def send_head(daemon, headers):
    """Returns a socket on which the head of an `infer` request has been sent."""
    peer = open_socket(daemon)
    headers = {"Host": "localhost", "Authorization": f"Bearer {daemon.token}", **headers}
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    peer.sendall(f"POST {INFER_PATH} HTTP/1.1\r\n{lines}\r\n".encode())
    return peer


def read_response(peer):
    response = http.client.HTTPResponse(peer)
    response.begin()
    return Response(response)


def get_job_states(observer):
    return [job["state"] for job in observer.get_status()["jobs"]]


def start_long_run(client, observer):
    client.send("POST", "/v2/models/power/infer", *encode_request(LONG_RUN_INPUTS))
    wait_until(lambda: get_job_states(observer) == ["running"], "the job")


def wait_until_idle(observer):
    wait_until(lambda: get_job_states(observer) == [], "the cancellation")


def test_token_selects_the_tenant(start_daemon, connect_http):
    daemon = start_daemon(http=True, config=OTHER_TENANT)
    publish_affine(daemon)
    client = connect_http(daemon, None)
    assert client.get("/v2/health/live").status == client.get("/v2/health/ready").status == 200
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": daemon.token}):
        for path in ("/v2", "/v2/models/affine", "/v2/models/missing"):
            response = client.get(path, headers)
            assert (response.status, response.headers["WWW-Authenticate"]) == (401, "Bearer")
    # A proxy sends several tenants' requests on one connection.
    for token, status in ((daemon.token, 200), (OTHER_TOKEN, 404), (daemon.token, 200)):
        client.headers = {"Authorization": f"Bearer {token}"}
        assert client.post(INFER_PATH, *encode_request({"x": X})).status == status
        assert len(client.post("/v2/repository/index").document) == (status == 200)

    daemon.config_path.write_text(OTHER_TENANT)
    daemon.process.send_signal(signal.SIGHUP)
    wait_until(lambda: client.get("/v2").status == 401, "the revocation")
    assert daemon.token not in daemon.read_log()


@pytest.mark.parametrize("tenant", ["other", f"uid:{os.geteuid()}"])
def test_http_tenant_serves_requests_without_a_token(start_daemon, connect_http, tenant):
    daemon = start_daemon(http=True, config=f"[daemon]\nhttp_tenant = {tenant}\n{OTHER_TENANT}")
    publish_affine(daemon, constant=5, token=OTHER_TOKEN)
    publish_affine(daemon, constant=7, token="")
    client = connect_http(daemon, None)
    expected = X + (5 if tenant == "other" else 7)
    assert np.array_equal(client.infer("affine", {"x": X}).outputs["sum"], expected)
    assert client.get("/v2", {"Authorization": "Bearer wrong"}).status == 401
    assert client.get("/v2", {"Origin": "https://example.com"}).status == 401


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("http_tenant = nobody", "http_tenant must be"),
        ("listen = http://*:8000", "trusted_network"),
    ],
)
def test_unsafe_configuration_is_rejected(build_dir, tmp_path, settings, message):
    (tmp_path / "convd.conf").write_text(f"[daemon]\n{settings}\n")
    command = [build_dir / "bin/convd", "--check", "--config", tmp_path / "convd.conf"]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 1 and message in process.stderr


def test_body_over_the_limit_is_rejected(start_daemon, connect_http):
    daemon = start_daemon(http=True, config="[daemon]\nhttp_max_body = 1M")
    publish_affine(daemon)
    with send_head(daemon, {"Content-Length": MIB + 1}) as peer:
        response = read_response(peer)
    assert response.status == 413
    assert "Content-Length 1048577" in response.document["error"]
    # A client that reads only after sending everything gets the error, and no reset.
    for body in (bytes(32 * MIB), iter([bytes(MIB)] * 2)):
        response = connect_http(daemon).post(INFER_PATH, body)
        assert response.status == 413 and "http_max_body" in response.document["error"]


def test_body_is_charged_before_it_arrives(start_daemon, connect_raw):
    daemon = start_daemon(http=True, tenant="memory = 64M")
    publish_affine(daemon)
    observer = connect_raw(daemon)
    idle_bytes = observer.get_status()["client_bytes"]
    with send_head(daemon, {"Content-Length": 60 * MIB}):
        wait_until(lambda: observer.get_status()["client_bytes"] > 60 * MIB, "the charge")
        with send_head(daemon, {"Content-Length": 60 * MIB}) as peer:
            response = read_response(peer)
        assert response.status == 429 and "`memory` under" in response.document["error"]
    wait_until(lambda: observer.get_status()["client_bytes"] == idle_bytes, "the refund")


def test_connection_counts_against_its_tenant(start_daemon, connect_http):
    daemon = start_daemon(http=True, tenant="connections = 1")
    first, second = connect_http(daemon), connect_http(daemon)
    assert first.get("/v2").status == 200
    response = second.get("/v2")
    assert response.status == 429 and "`connections` under" in response.document["error"]
    first.close()
    wait_until(lambda: second.get("/v2").status == 200, "the first connection's end")


def test_slow_connections_time_out(start_daemon, connect_http):
    daemon = start_daemon(
        http=True, config="[daemon]\nhttp_timeout_seconds = 1\nhttp_connections = 3"
    )
    publish_affine(daemon)
    with (
        open_socket(daemon) as idle,
        open_socket(daemon) as slow_head,
        send_head(daemon, {"Content-Length": 10000}) as slow_body,
    ):
        queued = connect_http(daemon)
        queued.send("GET", "/v2")
        slow_head.sendall(b"GET /")
        open_peers = [slow_head, slow_body]

        def trickle_until_closed():
            for peer in select.select(open_peers, [], [], 0.1)[0]:
                open_peers.remove(peer)
            for peer in open_peers:
                with contextlib.suppress(ConnectionError):
                    peer.sendall(b"a")
            return not open_peers

        wait_until(trickle_until_closed, "the timeout")
        read_until_closed(idle)
        assert queued.receive().status == 200


def test_disconnection_and_timeout_cancel_the_job(start_daemon, connect_http, connect_raw):
    daemon = start_daemon_with_metrics(start_daemon, http=True, devices=["cpu"])
    publish_matrix_power(daemon)
    observer, client = connect_raw(daemon), connect_http(daemon)
    start_long_run(client, observer)
    client.close()
    wait_until_idle(observer)
    request = encode_request(LONG_RUN_INPUTS, parameters={"timeout": 1000})
    assert client.post("/v2/models/power/infer", *request).status == 504
    client.infer("power", {"x": np.zeros((2, 1), np.float32)})
    metrics = MetricsSnapshot(daemon)
    assert metrics("jobs_done_total", tenant="test") == 1
    for code in ("cancelled", "deadline_exceeded"):
        assert metrics("jobs_failed_total", tenant="test", code=code) == 1


def test_stopping_daemon_answers_its_requests(start_daemon, connect_http, connect_raw):
    daemon = start_daemon(http=True, devices=["cpu"])
    publish_matrix_power(daemon)
    client, probe = connect_http(daemon), connect_http(daemon)
    start_long_run(client, connect_raw(daemon))
    daemon.process.terminate()
    wait_until(lambda: probe.get("/v2/health/ready").status == 503, "the drain")
    assert probe.get("/v2/health/live").status == 200
    assert daemon.stop() == 0
    assert client.receive().status == 503


def test_request_keeps_the_version_that_it_started_with(start_daemon, connect_http):
    daemon = start_daemon(http=True)
    old_version = publish_affine(daemon, constant=2)
    body, headers = encode_request({"x": X})
    with send_head(
        daemon, {**headers, "Content-Length": len(body), "Expect": "100-continue"}
    ) as peer:
        assert peer.recv(100).startswith(b"HTTP/1.1 100")
        publish_affine(daemon, constant=3)
        assert np.array_equal(connect_http(daemon).infer("affine", {"x": X}).outputs["sum"], X + 3)
        peer.sendall(body)
        response = read_response(peer)
    assert response.document["model_version"] == old_version
    assert np.array_equal(response.outputs["sum"], X + 2)


def test_concurrent_requests_get_their_own_results(http_daemon, connect_http):
    def run_requests(client, seed):
        for index in range(6):
            x = np.random.default_rng([seed, index]).standard_normal((500, 3), np.float32)
            assert np.array_equal(
                client.infer("affine", {"x": x}, index % 2 == 0).outputs["sum"], x + 2
            )

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(run_requests, [connect_http(http_daemon) for _ in range(8)], range(8)))


def test_requests_are_batched_with_other_clients(start_daemon, connect_http, connect_raw):
    daemon = start_daemon(http=True, devices=["cpu"])
    local_client = connect_raw(daemon, token=daemon.token)
    builder = GraphBuilder(local_client)
    x = builder.node("input", [], name="x", shape=[1, 2048])
    weights = builder.constant(2048, 2048)
    graph = builder.create(builder.node("matmul", [], x, weights, name="y"))
    local_client.call(publish={"tensor": graph, "name": "dense"})
    clients = [connect_http(daemon) for _ in range(6)]
    inputs = np.random.default_rng(0).standard_normal((len(clients) + 1, 1, 2048), np.float32)

    def run_concurrently():
        with suspend_daemon(daemon):
            for client, x in zip(clients, inputs[1:], strict=True):
                client.send("POST", "/v2/models/dense/infer", *encode_request({"x": x}))
            local_client.send(run=make_graph_job(graph, inputs[0]))
        outputs = [decode_array(local_client.receive().results[0].out)]
        outputs += [client.receive().outputs["y"] for client in clients]
        assert_close(np.stack(outputs), inputs @ weights.array)
        return local_client.get_status()["jobs_merged"]

    wait_until(run_concurrently, "a batch")


def test_haproxy_adds_tls_and_forwards_disconnections(start_daemon, connect_http, connect_raw):
    daemon, port = start_daemon(http=True, devices=["cpu"]), find_free_port()
    publish_affine(daemon)
    publish_matrix_power(daemon)
    with contextlib.closing(HAProxy()) as proxy:
        section = (ROOT / "deploy/cluster/haproxy-http.cfg").read_text()
        section = section.replace("/etc/haproxy", str(proxy.directory))
        section = section.replace(":8443", f"127.0.0.1:{port}")
        with (proxy.directory / "haproxy.cfg").open("a") as config:
            config.write(section.replace(":8000", f":{daemon.http_port}"))
        proxy.start()
        context = ssl.create_default_context(cafile=proxy.authority.path)
        # The test authority has no key usage extension, which Python 3.13 requires by default.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        connection = http.client.HTTPSConnection(
            "127.0.0.1", port, timeout=TIMEOUT_SECONDS, context=context
        )
        client, observer = connect_http(daemon, connection=connection), connect_raw(daemon)
        x = np.arange(300000, dtype=np.float32).reshape(-1, 3)
        assert np.array_equal(client.infer("affine", {"x": x}).outputs["sum"], x + 2)
        start_long_run(client, observer)
        client.close()
        wait_until_idle(observer)

"""Certificate verification, and side effects of TLS on the client process."""

import os
import signal
import subprocess
import sys

import convd
import numpy as np
import pytest
from daemon_process import ROOT, TIMEOUT_SECONDS, find_free_port
from doc_examples import get_command_output, read_code_blocks
from faulty_proxy import FaultyProxy
from haproxy import CertificateAuthority, run_openssl
from workloads import check_matmul, expect_error


@pytest.fixture
def start_tls_proxy(daemon, start_proxy):
    return lambda **options: start_proxy(f"127.0.0.1:{daemon.port} no-check", **options)


@pytest.mark.parametrize(
    ("certificate", "host", "reason"),
    [
        ({"names": "DNS:elsewhere.example,IP:127.0.0.1"}, "localhost", "hostname mismatch"),
        ({"names": "DNS:localhost,IP:127.0.0.2"}, "127.0.0.1", "IP address mismatch"),
        ({"names": "DNS:127.0.0.1"}, "127.0.0.1", "IP address mismatch"),
        ({"days": 0}, "localhost", "has expired"),
    ],
)
def test_invalid_certificate_is_rejected(daemon, start_tls_proxy, certificate, host, reason):
    proxy = start_tls_proxy(**certificate)
    with expect_error("unauthenticated", match=reason):
        convd.connect(proxy.make_url(f"{host}:{proxy.port}"), daemon.token)


def test_ca_option_replaces_system_trust_store(daemon, tmp_path, monkeypatch):
    plain_url = daemon.get_url("tls").partition("?")[0]
    with expect_error("unauthenticated", match=r"issuer.*\?ca=FILE"):
        convd.connect(plain_url, daemon.token)
    monkeypatch.setenv("SSL_CERT_FILE", str(daemon.proxy.authority.path))
    with convd.connect(plain_url.replace("127.0.0.1", "localhost"), daemon.token) as client:
        check_matmul(client)
    with expect_error("unauthenticated", match="certificate"):
        convd.connect(f"{plain_url}?ca={CertificateAuthority(tmp_path).path}", daemon.token)


def test_certificate_is_verified_on_reconnect(daemon, start_tls_proxy, tmp_path):
    proxy = start_tls_proxy()
    with convd.connect(proxy.url, daemon.token, TIMEOUT_SECONDS) as client:
        proxy.kill()
        CertificateAuthority(tmp_path).issue(proxy.directory / "convd.pem", "IP:127.0.0.1", days=2)
        proxy.start()
        with expect_error("unauthenticated", match="certificate"):
            check_matmul(client)


def test_ca_file_accepts_pem_variants_only(daemon, tmp_path):
    path = tmp_path / "my ca?.pem"
    url = f"{daemon.get_url('tls').partition('?')[0]}?ca={path}"
    pem = daemon.proxy.authority.path.read_bytes()
    with expect_error("invalid_argument", match="No such file"):
        convd.connect(url, daemon.token)
    for unusable in (b"", run_openssl("x509", "-outform", "der", input=pem)):
        path.write_bytes(unusable)
        with expect_error("invalid_argument", match="PEM"):
            convd.connect(url, daemon.token)
    bundle = CertificateAuthority(tmp_path).path.read_bytes() + b"# ours\n" + pem
    for usable in (bundle, b"\xef\xbb\xbf" + pem.replace(b"\n", b"\r\n"), pem.rstrip()):
        path.write_bytes(usable)
        convd.connect(url, daemon.token).close()


def test_wrong_scheme_or_port_error_suggests_fix(daemon):
    with expect_error("protocol", match="takes tcp://"):
        convd.connect(f"tls+{daemon.tcp_url}", daemon.token)
    with expect_error("unavailable", match="proxy"):
        convd.connect(f"tls+tcp://127.0.0.1:{find_free_port()}", daemon.token)
    with expect_error("unavailable", match=r"tls\+tcp://"):
        convd.connect(daemon.get_url("tls").partition("?")[0].removeprefix("tls+"), daemon.token)


def test_connection_resets_lose_no_data_and_raise_no_sigpipe(daemon, start_tls_proxy):
    proxy, x = start_tls_proxy(), np.arange(2_000_000, dtype=np.int32)
    sigpipe_set = {signal.SIGPIPE}
    with (
        FaultyProxy(proxy.port) as faulty_proxy,
        convd.connect(
            proxy.make_url(faulty_proxy.address), daemon.token, reconnect_timeout=TIMEOUT_SECONDS
        ) as client,
    ):
        faulty_proxy.reset_probability = 0.03
        signal.pthread_sigmask(signal.SIG_BLOCK, sigpipe_set)
        try:
            while faulty_proxy.reset_count < 20:
                np.testing.assert_array_equal(client.copy(x), x)
            assert signal.SIGPIPE not in signal.sigpending()
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, sigpipe_set)


def test_exit_is_clean_while_background_thread_runs(daemon):
    program = """if True:
        import ctypes, hashlib, convd, numpy as np
        c, a = convd.connect(), np.ones((600, 600), np.float32)
        futures = [c.submit.matmul(a, a) for _ in range(10)]
        ctypes.CDLL(None).exit(0)
    """
    for _ in range(3):
        get_command_output(sys.executable, "-c", program, env=daemon.make_client_env("tls"))


@pytest.mark.parametrize(("transport", "loaded"), [("local", False), ("tcp", False), ("tls", True)])
def test_only_tls_loads_openssl(daemon, build_dir, transport, loaded):
    env = {**daemon.make_client_env(transport), "LD_DEBUG": "files"}
    command = [build_dir / "bin/convctl", "status"]
    process = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    assert ("libssl" in process.stderr) == loaded


def test_broken_openssl_is_reported(daemon, build_dir, tmp_path):
    (tmp_path / "libssl.so.3").write_text("not a library")
    env = {**daemon.make_client_env("tls"), "LD_LIBRARY_PATH": os.fspath(tmp_path)}
    command = [build_dir / "bin/convctl", "status"]
    process = subprocess.run(command, env=env, capture_output=True, text=True)
    assert process.returncode == 1
    assert "needs OpenSSL" in process.stderr


def test_cluster_docs_examples_run(daemon, start_tls_proxy, build_dir):
    proxy = start_tls_proxy()
    script = next(block for block in read_code_blocks("cluster.md", "sh") if "openssl" in block)
    get_command_output(
        "sh", "-ec", script.replace("convd.example.com", "localhost"), cwd=proxy.directory
    )
    proxy.kill()
    env = {
        **daemon.make_client_env("tcp"),
        "CONVD_URL": proxy.start().make_url(f"localhost:{proxy.port}"),
    }
    program = read_code_blocks("cluster.md", "python")[0] + "print(y.max())"
    assert get_command_output(sys.executable, "-c", program, env=env) == "27.0\n"

    config = proxy.directory / "convd.conf"
    config.touch(0o600)
    config.write_text(read_code_blocks("cluster.md", "ini")[0])
    for path in (config, ROOT / "deploy/cluster/convd.conf"):
        get_command_output(build_dir / "bin/convd", "--config", path, "--check")

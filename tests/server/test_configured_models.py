"""The [model NAME] sections of the daemon's configuration."""

import os
import shutil
import signal
import subprocess

import convd
import pytest
from convctl_runner import CONVCTL_PATH
from daemon_process import BUILD_DIR, find_free_port, start_child, wait_until
from doc_examples import read_code_blocks
from metrics_client import fetch_http, start_daemon_with_metrics
from onnx_builder import (
    assert_close,
    evaluate_model,
    make_classifier,
    make_random_array,
    save_model,
)

X = make_random_array(1, 3, 6, 6)


def test_models_return_after_restart_and_are_replaced_on_reload(start_daemon, tmp_path):
    path = save_model(make_classifier(), tmp_path / "net.onnx")
    config = f"""
        [model broken]
        file = absent.onnx
        [model net]
        file = {path}
        tenant = test
        shared = yes
        warm_up = 1,3,6,6
        warm_up = 2,3,6,6
    """
    daemon = start_daemon(config=config, env={"CONVD_TOKEN": "not-for-the-loader"})
    with daemon.connect() as client:
        model = client.open_model("net", "test", follow=True)
        assert client.status()["jobs_done"] >= 4
        assert f"{daemon.directory}/absent.onnx" in daemon.read_log()
        assert "model broken was not loaded" in daemon.read_log()
        daemon.kill()
        daemon.start()
        assert_close(model(X), *evaluate_model(make_classifier(), X))

        first_version = model.version
        save_model(make_classifier(seed=1), path)
        daemon.process.send_signal(signal.SIGHUP)
        wait_until(lambda: model.version != first_version, "the new version")
        assert_close(model(X), *evaluate_model(make_classifier(seed=1), X))
        with pytest.raises(convd.Error, match="broken"):
            client.open_model("broken")


def test_daemon_is_not_ready_until_models_are_loaded(start_daemon, tmp_path):
    save_model(make_classifier(), tmp_path / "net.onnx")
    # The daemon runs the convctl that is beside it, and this one waits for a line of input.
    os.mkfifo(tmp_path / "gate")
    (tmp_path / "convctl").write_text(
        f'#!/bin/sh\nread _ <{tmp_path}/gate\nexec {CONVCTL_PATH} "$@"\n'
    )
    (tmp_path / "convctl").chmod(0o700)
    program = shutil.copy(BUILD_DIR / "bin/convd", tmp_path)
    daemon = start_daemon_with_metrics(
        start_daemon,
        sections=f"[model net]\nfile = {tmp_path}/net.onnx",
        wrapper=["sh", "-c", f'exec {program} "$@"'],
    )
    assert fetch_http(daemon.metrics_port, "/healthz")[0] == 503
    assert fetch_http(daemon.metrics_port, "/livez")[0] == 200
    (tmp_path / "gate").write_text("\n")
    wait_until(lambda: fetch_http(daemon.metrics_port, "/healthz")[0] == 200, "readiness")
    with daemon.connect() as client:
        assert [name["name"] for name in client.status()["names"]] == ["net"]


def test_daemon_without_local_socket_loads_models(tmp_path):
    save_model(make_classifier(), tmp_path / "net.onnx")
    port, config_path = find_free_port(), tmp_path / "convd.ini"
    config_path.write_text(
        f"[daemon]\nlisten = http://127.0.0.1:{port}\nhttp_tenant = uid:{os.getuid()}\n"
        f"device = cpu\ncache_dir = {tmp_path}\n[model net]\nfile = net.onnx\n"
    )
    log_path = tmp_path / "log"
    process = start_child([BUILD_DIR / "bin/convd", "--config", config_path], log_path)
    try:
        wait_until(lambda: "listening" in log_path.read_text(), "the daemon")
        wait_until(lambda: fetch_http(port, "/v2/health/ready")[0] == 200, "readiness")
        assert fetch_http(port, "/v2/models/net/ready")[0] == 200
    finally:
        process.terminate()
        assert process.wait() == 0


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("shared = yes", ":1: model a has no file"),
        ("file = a\ntenant = nobody", ':1: model a has the tenant "nobody"'),
        ("file = a\nprecision = f8", ":3: precision must be tf32, f16 or bf16"),
        ("file = a\nwarm_up = large", ":3: warm_up must be a shape"),
        ("file = a\n[model a]\nfile = b", ":3: model a is already defined on line 1"),
        ("file = a\n[model  a ]\nfile = b", ":3: model a is already defined on line 1"),
        ("file = a\n; [model b]\nfile = b", ":4: file is set twice"),
        ("file = a\nshared = no\nshared = yes", ":4: shared is set twice"),
    ],
)
def test_invalid_model_section_is_rejected(tmp_path, text, expected_message):
    (tmp_path / "convd.ini").write_text(f"[model a]\n{text}\n")
    command = [BUILD_DIR / "bin/convd", "--check", "--config", tmp_path / "convd.ini"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 1 and expected_message in process.stderr


def test_manual_example_loads_its_model(start_daemon, tmp_path):
    path = save_model(make_classifier(), tmp_path / "net.onnx")
    (example,) = read_code_blocks("serving.md", "ini")
    example = example.replace("models/resnet50.onnx", str(path)).replace("224", "6")
    daemon = start_daemon(config=example.replace("user = alice", "user = nobody"))
    with daemon.connect() as client:
        actual = client.open_model("classifier", "alice")(X)
    assert_close(actual, *evaluate_model(make_classifier(), X), bound=1e-2)

"""Daemon startup, idle behavior and shutdown."""

import contextlib
import os
import resource
import signal
import stat
import subprocess
import time
from pathlib import Path

import pytest
from daemon_process import BUILD_DIR, TIMEOUT_SECONDS, start_child, wait_until
from raw_client import (
    RequestError,
    decode_array,
    get_error_code,
    get_relay_pid,
    make_copy_job,
    make_inline_operand,
    make_long_running_job,
    make_matmul_job,
    make_ones_operand,
    make_slow_job,
    pb,
    reload_config,
    wait_for_status,
)

CONVD_PATH = BUILD_DIR / "bin/convd"


def get_startup_error(*args):
    process = subprocess.run(
        [CONVD_PATH, "--device", "cpu", *args],
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert process.returncode in (1, 2)
    return process.stderr


def test_second_daemon_fails_without_affecting_first(daemon, connect_raw):
    assert "already serving" in get_startup_error("--listen", daemon.url)
    connect_raw(daemon).assert_serving()


def test_startup_fails_if_port_is_in_use(daemon):
    message = get_startup_error("--listen", daemon.tcp_url, "--config", daemon.config_path)
    assert f"cannot listen on {daemon.tcp_url}" in message


def test_stale_socket_is_replaced(start_daemon, connect_raw):
    daemon = start_daemon()
    daemon.kill()
    assert daemon.socket_path.exists()
    connect_raw(daemon.start()).assert_serving()


def test_non_socket_file_is_not_replaced(daemon):
    path = daemon.directory / "notes"
    path.write_text("user data")
    assert "not a socket" in get_startup_error("--listen", f"ipc://{path}")
    assert path.read_text() == "user data"


@pytest.mark.parametrize(
    ("args", "expected_message"),
    [
        (["--threads", "many"], "threads must be an integer"),
        (["--listen", "http://localhost"], "expected ipc:///path"),
        (["--listen", "ipc:///" + "x" * 120], "at most 107 bytes"),
        (["--listen", "tcp://127.0.0.1:7410"], "would reject every client"),
        (["--device", "abacus"], "abacus"),
        (["serve"], "unexpected argument"),
    ],
)
def test_invalid_command_line_is_reported(args, expected_message):
    assert expected_message in get_startup_error(*args)


def test_default_socket_is_private_and_removed_on_exit(daemon):
    directory = daemon.directory / "runtime"
    directory.mkdir()
    env = {**os.environ, "XDG_RUNTIME_DIR": str(directory)}
    command = [CONVD_PATH, "--device", "cpu", "--cache-dir", daemon.directory / "other-cache"]
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("listening" in line for line in process.stderr)
            assert stat.S_IMODE((directory / "convd.sock").stat().st_mode) == 0o600
        finally:
            process.terminate()
    assert process.returncode == 0
    assert not list(directory.iterdir())


def test_sigterm_lets_accepted_jobs_finish(start_daemon, connect_raw, transport):
    daemon = start_daemon(tcp=True)
    client, relay = connect_raw(daemon, transport), get_relay_pid(daemon)
    for job in (1, 2, 3):
        client.call(submit=make_slow_job(48, id=job))
    daemon.process.terminate()
    for result in client.collect(1, 2, 3).values():
        assert (decode_array(result.out) == 4096).all()
    assert daemon.process.wait(TIMEOUT_SECONDS) == 0
    assert not daemon.socket_path.exists()
    assert not Path(f"/proc/{relay}").exists()


def test_draining_daemon_rejects_jobs_and_exits_on_second_signal(start_daemon, connect_raw):
    daemon = start_daemon()
    client = connect_raw(daemon)
    client.call(submit=make_long_running_job(id=1))
    daemon.process.terminate()
    with pytest.raises(RequestError, match="unavailable: the daemon is stopping"):
        wait_until(client.assert_serving)
    daemon.process.send_signal(signal.SIGINT)
    assert get_error_code(client.collect(1)[1]) == "unavailable"
    assert daemon.process.wait(TIMEOUT_SECONDS) == 0


def test_file_size_limit_does_not_kill_daemon(start_daemon, connect_raw):
    daemon = start_daemon(devices=["cpu"])
    client = connect_raw(daemon)
    resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
    # Both the log and the tuning store are files.
    daemon.process.send_signal(signal.SIGHUP)
    with contextlib.suppress(RequestError):
        client.call(
            tune={
                "job": make_matmul_job(make_ones_operand(4, 4), make_ones_operand(4, 4)),
                "budget_ms": 1,
            }
        )
    for signal_number in (signal.SIGXFSZ, signal.SIGPIPE, signal.SIGTTOU, signal.SIGUSR2):
        daemon.process.send_signal(signal_number)
        client.assert_serving()


def test_cpu_time_limit_lets_accepted_jobs_finish(start_daemon, connect_raw):
    daemon = start_daemon()
    client = connect_raw(daemon)
    client.call(submit=make_slow_job(48, id=1))
    daemon.process.send_signal(signal.SIGXCPU)
    wait_until(lambda: "RLIMIT_CPU" in daemon.read_log())
    daemon.process.send_signal(signal.SIGXCPU)
    assert (decode_array(client.collect(1)[1].out) == 4096).all()
    assert daemon.process.wait(TIMEOUT_SECONDS) == 0


def test_control_signals_during_startup_are_deferred(start_daemon):
    daemon = start_daemon()
    daemon.stop()
    # Reading the configuration from a FIFO blocks the daemon before it has signal handlers.
    daemon.config_path.unlink()
    os.mkfifo(daemon.config_path, 0o600)
    daemon.process = start_child(daemon.command, daemon.log_path)
    with daemon.config_path.open("w"):
        daemon.config_path.unlink()
        daemon.config_path.touch()
        daemon.process.send_signal(signal.SIGUSR1)
        daemon.process.send_signal(signal.SIGHUP)
    wait_until(lambda: "reloaded the configuration" in daemon.read_log(), "the deferred SIGHUP")


def test_idle_daemon_trims_pools_and_stops_waking(start_daemon, connect_raw):
    daemon = start_daemon(devices=["cpu"])
    client = connect_raw(daemon)
    tensor = client.copy_to_tensor(make_ones_operand(1 << 22))
    client.call(release=[tensor])

    def read_context_switches():
        return [
            [line for line in path.read_text().splitlines() if "ctxt_switches" in line]
            for path in Path(f"/proc/{daemon.pid}/task").glob("*/status")
            if "convd" in path.read_text()
        ]

    def has_no_wakeups():
        before = read_context_switches()
        time.sleep(1.1)
        return read_context_switches() == before

    if "tsan" in Path(f"/proc/{daemon.pid}/maps").read_text():
        pytest.skip("ThreadSanitizer has a thread of its own")
    wait_until(has_no_wakeups, "the daemon to sleep")
    assert client.get_status()["devices"][0]["pooled_bytes"] == 0


def test_default_thread_count_follows_affinity(start_daemon, connect_raw):
    core = str(min(os.sched_getaffinity(0)))
    daemon = start_daemon(wrapper=["taskset", "-c", core], devices=["cpu"])
    assert connect_raw(daemon).get_status()["devices"][0]["lanes"] == 1


def test_solvers_are_disabled_by_environment_and_config(start_daemon, connect_raw):
    daemon = start_daemon(env={"CONVD_DISABLE_SOLVERS": "abacus, repeat"})
    client = connect_raw(daemon)
    assert '"abacus"' in daemon.read_log()
    batched = [make_inline_operand([[[1]], [[2]]])] * 2
    with pytest.raises(RequestError, match="it is disabled"):
        client.run(make_matmul_job(*batched, options={"plan": "repeat"}))

    client.run(make_slow_job(1))
    reload_config(daemon, "[daemon]\ndisable_solvers = naive\n")
    with pytest.raises(RequestError, match="it is disabled"):
        client.run(make_slow_job(1))
    reload_config(daemon, "")
    client.run(make_slow_job(1))


def test_report_contains_plan_and_timings(daemon, connect_raw, devices):
    client = connect_raw(daemon)
    assert not client.call(run=make_slow_job()).results[0].HasField("report")
    start_time = time.monotonic_ns()
    report = client.call(run=make_slow_job(report=True)).results[0].report
    assert report.plan == "naive"
    assert report.device in devices
    assert min(report.queue_ns, report.copy_ns) >= 0
    assert 0 < report.kernel_ns < time.monotonic_ns() - start_time


def test_status_counts_clients_bytes_and_jobs(start_daemon, connect_raw):
    daemon = start_daemon()
    observer, client = connect_raw(daemon), connect_raw(daemon)
    assert client.call(hello={}).welcome.lease_ms == 0
    client.call(run=make_copy_job(make_ones_operand(pb.CHUNK_BYTES), resident=True))
    status = observer.get_status()
    assert (status["clients"], status["jobs_done"]) == (2, 1)
    assert 0 <= status["client_bytes"] - 4 * pb.CHUNK_BYTES < 4096
    client.close()
    wait_for_status(observer, clients=1, client_bytes=0)

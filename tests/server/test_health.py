"""`convctl status` and the health endpoints report whether the daemon can serve jobs."""

import json
import os
import signal
import socket
import time
from pathlib import Path

from convctl_runner import Convctl
from daemon_process import TIMEOUT_SECONDS, wait_until
from metrics_client import MetricsSnapshot, fetch_http, start_daemon_with_metrics
from raw_client import NEEDS_EMULATOR, get_relay_pid, make_long_running_job, make_slow_job

SHORT_STUCK_TIMEOUT = "stuck_seconds = 1"


def run_status_command(daemon, options=""):
    return Convctl(daemon.directory, daemon).run(f"status --json {options}")


def probe_health(daemon):
    """Returns [is ready, is alive], from /healthz and /livez."""
    return [fetch_http(daemon.metrics_port, path)[0] == 200 for path in ("/healthz", "/livez")]


def test_daemon_is_not_ready_until_models_are_loaded(start_daemon):
    daemon = start_daemon_with_metrics(start_daemon, args=["--loading"])
    assert probe_health(daemon) == [False, True]
    assert "loading" in fetch_http(daemon.metrics_port, "/healthz")[1]
    daemon.process.send_signal(signal.SIGUSR1)
    wait_until(lambda: probe_health(daemon) == [True, True], "the daemon to be ready")


@NEEDS_EMULATOR
def test_one_stuck_device_fails_status(start_daemon, connect_raw):
    daemon = start_daemon_with_metrics(
        start_daemon,
        SHORT_STUCK_TIMEOUT,
        devices=["cpu", "emulator"],
        env={"CONVD_EMULATOR": "paused=1"},
    )
    try:
        assert run_status_command(daemon).returncode == 0
        client = connect_raw(daemon)
        client.call(submit={**make_slow_job(1, 1, id=1), "options": {"device": "emulator"}})
        wait_until(lambda: not client.get_status()["healthy"], "the device to count as stuck")
        client.run({**make_slow_job(), "options": {"device": "cpu"}})

        process = run_status_command(daemon)
        assert process.returncode == 1
        assert "emulator is stuck" in process.stderr
        cpu, gpu = json.loads(process.stdout)["devices"]
        assert (cpu["health"], gpu["health"], gpu["running"]) == ("ok", "stuck", 1)
        assert gpu["stalled_ms"] >= 1000
        assert probe_health(daemon) == [False, False]
        assert MetricsSnapshot(daemon)("device_health", device="emulator", state="stuck") == 1
        assert "PROBLEM: emulator is stuck" in Convctl(daemon.directory, daemon)(
            "top --interval 1ms"
        )

        # The device still has the job after its client has disconnected.
        observer = connect_raw(daemon)
        client.close()
        wait_until(lambda: observer.get_status()["clients"] == 1, "the disconnection")
        assert [job["state"] for job in observer.get_status()["jobs"]] == ["running"]
        jobs = json.loads(Convctl(daemon.directory, daemon)("jobs --json"))
        assert [job["device"] for job in jobs] == ["emulator"]
    finally:
        daemon.kill()


@NEEDS_EMULATOR
def test_lost_device_fails_status(start_daemon, connect_raw):
    daemon = start_daemon(devices=["emulator"], env={"CONVD_EMULATOR": "lose_device=1"})
    client = connect_raw(daemon)
    client.call(submit=make_slow_job(1, 1, id=1))
    wait_until(lambda: "a device is lost" in daemon.read_log())
    assert run_status_command(daemon).returncode == 1
    assert daemon.process.wait(TIMEOUT_SECONDS) == 1


def test_hung_event_loop_fails_status(start_daemon):
    daemon = start_daemon()
    daemon.process.send_signal(signal.SIGSTOP)
    wait_until(lambda: "T (stopped)" in Path(f"/proc/{daemon.pid}/status").read_text())
    assert run_status_command(daemon, "--timeout 0.2").returncode == 1
    daemon.process.send_signal(signal.SIGCONT)
    assert run_status_command(daemon).returncode == 0


def test_long_job_and_idle_period_are_not_stalls(start_daemon, connect_raw):
    client = connect_raw(
        start_daemon_with_metrics(start_daemon, SHORT_STUCK_TIMEOUT, devices=["cpu"])
    )
    client.assert_serving()
    time.sleep(1.1)
    assert client.get_status()["devices"][0]["stalled_ms"] == 0
    client.call(submit=make_long_running_job(id=1))
    assert client.get_status()["healthy"]

    def is_healthy_with_old_job():
        state = client.get_status()
        age_ms = state["jobs"][0]["age_ms"]
        return age_ms > 1500 and state["healthy"] and state["devices"][0]["stalled_ms"] < 1000

    wait_until(is_healthy_with_old_job, "a long job on a healthy device")


def test_draining_daemon_is_alive_but_not_ready(start_daemon, connect_raw):
    daemon = start_daemon_with_metrics(start_daemon)
    client = connect_raw(daemon)
    client.call(submit=make_long_running_job(id=1))
    assert probe_health(daemon) == [True, True]
    daemon.process.terminate()
    wait_until(lambda: probe_health(daemon) == [False, True], "the drain")
    assert MetricsSnapshot(daemon)("stopping") == 1
    client.close()


def test_daemon_is_not_ready_while_relay_cannot_listen(start_daemon):
    daemon = start_daemon_with_metrics(start_daemon, tcp=True)
    relay = get_relay_pid(daemon)
    daemon.process.send_signal(signal.SIGSTOP)
    os.kill(relay, signal.SIGKILL)

    def try_bind_port():
        try:
            return socket.create_server(("127.0.0.1", daemon.port))
        except OSError:
            return None

    with wait_until(try_bind_port, "the relay's port"):
        daemon.process.send_signal(signal.SIGCONT)
        wait_until(lambda: probe_health(daemon) == [False, True], "the probe to fail")
    wait_until(lambda: probe_health(daemon) == [True, True], "a new relay")


def test_stalled_relay_fails_readiness_and_is_replaced(start_daemon, connect_raw):
    daemon = start_daemon_with_metrics(start_daemon, "stuck_seconds = 2", tcp=True)
    local, relay = connect_raw(daemon), get_relay_pid(daemon)
    os.kill(relay, signal.SIGSTOP)
    problem = wait_until(lambda: local.get_status().get("problem"), "the stall to be reported")
    assert "relay is stalled" in problem
    assert probe_health(daemon) == [False, True]
    assert MetricsSnapshot(daemon)("relay_stalled") == 1
    wait_until(lambda: probe_health(daemon) == [True, True], "a new relay")
    assert get_relay_pid(daemon) != relay
    connect_raw(daemon, "tcp").assert_serving()

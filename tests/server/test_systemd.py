"""Socket activation, notifications, the watchdog and the journal, without a service manager."""

import os
import select
import shutil
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import convd
import numpy as np
import pytest
from daemon_process import BUILD_DIR, TIMEOUT_SECONDS, Daemon, wait_until
from raw_client import (
    NEEDS_EMULATOR,
    RequestError,
    decode_array,
    get_error_code,
    make_long_running_job,
    make_slow_job,
    reload_config,
)

NEEDS_SOCKET_ACTIVATE = pytest.mark.skipif(
    not shutil.which("systemd-socket-activate"), reason="systemd is not installed"
)
A, B = np.ones((2, 3), np.float32), np.ones((3, 2), np.float32)


class NotificationSocket:
    def __init__(self):
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind("")
        self.env = {"NOTIFY_SOCKET": "@" + self.socket.getsockname()[1:].decode()}
        self.socket.settimeout(TIMEOUT_SECONDS)

    def receive(self):
        return self.socket.recv(4096).decode().splitlines()

    def wait_for_line(self, expected_line):
        while expected_line not in (lines := self.receive()):
            pass
        return lines

    def drain(self):
        lines = []
        while select.select([self.socket], [], [], 0)[0]:
            lines += self.receive()
        return lines


@pytest.fixture
def notifications():
    instance = NotificationSocket()
    yield instance
    instance.socket.close()


class FakeServiceManager:
    """Keeps a listening socket open across daemon restarts, as systemd does."""

    def __init__(self, daemon):
        self.daemon = daemon
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.bind(str(daemon.socket_path))
        self.socket.listen(64)

    def start(self, *options):
        script = 'LISTEN_PID=$$ LISTEN_FDS=1 exec "$@" 3<&0 0</dev/null'
        with self.daemon.log_path.open("a") as log:
            self.daemon.process = subprocess.Popen(
                ["sh", "-c", script, "sh", *self.daemon.command, *options],
                stdin=self.socket,
                stderr=log,
                env=self.daemon.env,
            )

    def restart(self):
        assert self.daemon.stop() == 0
        self.start()


@pytest.fixture
def manager(devices):
    instance = FakeServiceManager(Daemon(devices=devices))
    yield instance
    instance.socket.close()
    instance.daemon.__exit__()


@NEEDS_SOCKET_ACTIVATE
def test_first_client_activates_daemon(tmp_path, notifications, devices):
    daemon = Daemon()
    command = ["systemd-socket-activate", "--listen", daemon.socket_path, "-E", "NOTIFY_SOCKET"]
    command += ["-E", f"XDG_RUNTIME_DIR={tmp_path}", BUILD_DIR / "bin/convd"]
    command += ["--device", devices[0], "--cache-dir", daemon.cache_dir]
    daemon.process = subprocess.Popen(command, env={**os.environ, **notifications.env})
    try:
        wait_until(daemon.socket_path.exists)
        assert notifications.drain() == []
        with daemon.connect() as client:
            assert (client.matmul(A, B) == 3).all()
        assert notifications.receive() == ["READY=1", "STATUS=serving"]
        assert not list(tmp_path.iterdir()), (
            "an activated daemon must not create the default socket"
        )

        assert daemon.stop() == 0
        assert "STOPPING=1" in notifications.receive()
        assert daemon.socket_path.exists(), "the daemon must not remove systemd's socket"
    finally:
        daemon.__exit__()


@NEEDS_SOCKET_ACTIVATE
def test_datagram_socket_is_rejected(daemon):
    path = str(daemon.directory / "datagrams")
    command = ["systemd-socket-activate", "--datagram", "--listen", path, BUILD_DIR / "bin/convd"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: os.path.exists(path))
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as peer:
            peer.sendto(b"wake up", path)
        assert "only ListenStream=/path" in process.communicate(timeout=TIMEOUT_SECONDS)[1]
    assert process.returncode == 1


def test_reload_notifies_on_success_and_failure(start_daemon, notifications):
    daemon = start_daemon(env=notifications.env)
    notifications.wait_for_line("READY=1")
    for text, status in [("", "serving"), ("[what]\na = 1", "serving, with the old configuration")]:
        reload_config(daemon, text)
        assert notifications.receive() == ["RELOADING=1"]
        assert notifications.receive() == ["READY=1", f"STATUS={status}"]


def test_watchdog_is_notified_while_idle_and_during_long_job(
    start_daemon, connect_raw, notifications
):
    env = {**notifications.env, "WATCHDOG_USEC": "200000"}
    daemon = start_daemon(env=env, config="[daemon]\nstuck_seconds = 1", devices=["cpu"])
    for _ in range(3):
        notifications.wait_for_line("WATCHDOG=1")
    client = connect_raw(daemon)
    client.call(submit=make_long_running_job(id=1))
    start_time = time.monotonic()
    while time.monotonic() < start_time + 1.3:
        notifications.wait_for_line("WATCHDOG=1")
    notifications.drain()
    notifications.wait_for_line("WATCHDOG=1")
    client.close()
    notifications.socket.close()


@NEEDS_EMULATOR
def test_stuck_device_stops_watchdog_notifications(start_daemon, connect_raw, notifications):
    env = {**notifications.env, "WATCHDOG_USEC": "200000", "CONVD_EMULATOR": "paused=1"}
    daemon = start_daemon(env=env, config="[daemon]\nstuck_seconds = 1", devices=["emulator"])
    notifications.wait_for_line("WATCHDOG=1")
    client = connect_raw(daemon)
    client.call(submit=make_slow_job(1, 1, id=1))

    def is_watchdog_suspended():
        notifications.drain()
        return "suspending watchdog notifications: emulator is stuck" in daemon.read_log()

    try:
        wait_until(is_watchdog_suspended)
        notifications.drain()
        time.sleep(0.3)
        assert not client.get_status()["healthy"], "the event loop must still respond"
        assert notifications.drain() == []

        daemon.process.terminate()
        notifications.wait_for_line("STOPPING=1")
        assert daemon.stop() == 1
        assert "without waiting for a stuck device" in daemon.read_log()
    finally:
        daemon.kill()


@pytest.mark.parametrize("is_journal", [True, False])
def test_log_has_priority_prefixes_only_for_journal(is_journal):
    daemon = Daemon(env={"CONVD_DISABLE_SOLVERS": "abacus"})
    daemon.log_path.touch()
    stream = (daemon.log_path if is_journal else daemon.config_path).stat()
    daemon.env["JOURNAL_STREAM"] = f"{stream.st_dev}:{stream.st_ino}"
    with daemon:
        reload_config(daemon, "invalid line")
        log = daemon.read_log()
    for priority, text in [
        (4, "cannot disable solver"),
        (6, "listening on"),
        (3, "keeping the old"),
    ]:
        prefix = f"<{priority}>" if is_journal else "convd: "
        assert f"\n{prefix}{text}" in f"\n{log}"


def test_restart_drains_jobs_and_defers_new_clients(manager, connect_raw):
    daemon = manager.daemon
    manager.start()
    worker, late_client, observer = connect_raw(daemon), connect_raw(daemon), connect_raw(daemon)
    worker.call(submit=make_long_running_job(id=1))
    worker.call(submit=make_slow_job(id=2, priority=1))
    old_instance = observer.call(hello={}).instance
    daemon.process.terminate()

    def is_request_deferred():
        late_client.send(run=make_slow_job(1, 1))
        if not select.select([late_client.socket], [], [], 0.5)[0]:
            return True
        late_client.receive()

    wait_until(is_request_deferred)

    def run_new_client():
        with daemon.connect() as client:
            weights = client.upload(B)
            return client.matmul(A, weights)

    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(run_new_client)
        assert (decode_array(worker.collect(2)[2].out) == 4096).all()
        time.sleep(0.2)
        assert not waiting.done()
        daemon.process.terminate()
        assert get_error_code(worker.collect(1)[1]) == "unavailable"
        with pytest.raises(RequestError, match="client_lost: the daemon is restarting"):
            late_client.receive()
        assert daemon.process.wait(TIMEOUT_SECONDS) == 0
        manager.start()
        assert (waiting.result(TIMEOUT_SECONDS) == 3).all()
    assert connect_raw(daemon).call(hello={}).instance != old_instance


def test_restart_is_transparent_to_busy_clients(manager):
    daemon, counts, running = manager.daemon, [0, 0, 0], True
    manager.start()

    def run_worker(index, reconnects):
        while running:
            with daemon.connect() as client:
                while running:
                    assert (client.matmul(A * counts[index] % 7, B) == counts[index] % 7 * 3).all()
                    counts[index] += 1
                    if reconnects:
                        break

    with ThreadPoolExecutor() as pool:
        workers = [pool.submit(run_worker, index, index == 0) for index in range(len(counts))]

        def wait_for_progress():
            targets = [count + 3 for count in counts]
            wait_until(
                lambda: (
                    all(count >= target for count, target in zip(counts, targets, strict=True))
                    or any(worker.done() for worker in workers)
                )
            )

        try:
            for _ in range(5):
                wait_for_progress()
                manager.restart()
            wait_for_progress()
        finally:
            running = False
        for worker in workers:
            worker.result()


def test_restart_while_loading_fails_pending_open(manager, connect_raw):
    manager.start("--loading")
    client = connect_raw(manager.daemon)
    client.assert_serving()
    client.send(open={"name": "weights"})
    assert manager.daemon.stop() == 0
    with pytest.raises(RequestError, match="client_lost"):
        client.receive()


def test_open_waits_for_missing_name_only_while_loading(start_daemon):
    daemon = start_daemon("--loading")
    with ThreadPoolExecutor() as pool, daemon.connect() as worker, daemon.connect() as loader:
        pending_open, missing_open = (
            pool.submit(worker.open, name) for name in ("weights", "absent")
        )
        with (
            daemon.connect(timeout=0.2) as short_timeout_client,
            pytest.raises(convd.Error) as caught,
        ):
            short_timeout_client.open("weights")
        assert caught.value.code == "timeout"
        assert not pending_open.done()

        loader.upload(B, name="weights")
        daemon.process.send_signal(signal.SIGUSR1)
        assert (pending_open.result(TIMEOUT_SECONDS).numpy() == B).all()
        assert missing_open.exception(TIMEOUT_SECONDS).code == "not_found"

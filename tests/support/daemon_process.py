"""Starts and stops private daemons for tests."""

import contextlib
import ctypes
import functools
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD_DIR = (ROOT / os.environ.get("CONVD_BUILD_DIR", "build")).resolve()
PR_SET_PDEATHSIG = 1
# Long enough for a loaded machine. Only a failing test reaches this timeout.
TIMEOUT_SECONDS = 60


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, description="the condition", timeout=TIMEOUT_SECONDS):
    """Polls until `condition()` is true, and returns its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {description}"
        time.sleep(0.005)
    return value


@contextlib.contextmanager
def suspend_daemon(daemon):
    """Keeps the daemon stopped by SIGSTOP for the duration of the block."""
    daemon.process.send_signal(signal.SIGSTOP)
    os.waitpid(daemon.pid, os.WUNTRACED)
    try:
        yield
    finally:
        daemon.process.send_signal(signal.SIGCONT)


def start_child(command, log_path, env=None):
    """Starts `command`, which is killed when the calling thread exits, so it cannot outlive the
    test run."""
    set_parent_death_signal = functools.partial(
        ctypes.CDLL(None).prctl, PR_SET_PDEATHSIG, signal.SIGKILL
    )
    with log_path.open("a") as log:
        return subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            preexec_fn=set_parent_death_signal,
        )


class Daemon:
    """A daemon process with its own directory, and a loopback port for each of `tcp` and `http`.

    The configuration defines the tenant "test", whose token is `token`. `tenant` adds lines to that
    section, and `config` adds whole sections. `wrapper` is a command prefix, such as taskset.
    """

    def __init__(
        self,
        *args,
        tcp=False,
        http=False,
        tenant="",
        config="",
        env=None,
        wrapper=(),
        devices=("cpu",),
    ):
        # Not pytest's tmp_path, which can be too long for a socket's address.
        self.directory = Path(tempfile.mkdtemp(prefix="convd-"))
        self.socket_path = self.directory / "convd.sock"
        self.config_path = self.directory / "convd.conf"
        self.cache_dir = self.directory / "cache"
        self.log_path = self.directory / "log"
        self.url = f"ipc://{self.socket_path}"
        self.port = find_free_port() if tcp else None
        self.tcp_url = f"tcp://127.0.0.1:{self.port}" if tcp else None
        self.http_port = find_free_port() if http else None
        self.token = secrets.token_hex(16)
        self.config_path.touch(0o600)
        self.config_path.write_text(f"{config}\n[tenant test]\ntoken = {self.token}\n{tenant}\n")
        self.env = {**os.environ, **(env or {})}
        self.command = [*wrapper, BUILD_DIR / "bin/convd", "--listen", self.url]
        self.command += ["--config", self.config_path, "--cache-dir", self.cache_dir, *args]
        self.command += ["--listen", self.tcp_url] if tcp else []
        self.command += ["--listen", f"http://127.0.0.1:{self.http_port}"] if http else []
        for device in () if "--device" in args else devices:
            self.command += ["--device", device]
        self.process = self.proxy = None

    @property
    def pid(self):
        return self.process.pid

    def read_log(self):
        return self.log_path.read_text(errors="replace")

    def start(self):
        """Starts or restarts the daemon, and waits until every endpoint accepts clients."""
        self.process = start_child(self.command, self.log_path, self.env)
        wait_until(
            lambda: self._sends_greeting(socket.AF_UNIX, str(self.socket_path)), "the daemon"
        )
        if self.port:
            wait_until(
                lambda: self._sends_greeting(socket.AF_INET, ("127.0.0.1", self.port)), "the relay"
            )
        return self

    def _sends_greeting(self, family, address):
        assert self.process.poll() is None, f"the daemon exited:\n{self.read_log()}"
        with socket.socket(family) as probe:
            probe.settimeout(TIMEOUT_SECONDS)
            try:
                probe.connect(address)
                return bool(probe.recv(8))
            except (ConnectionError, FileNotFoundError):
                return False

    def connect(self, transport="local", **options):
        """Returns a client: this Unix user for "local", the tenant "test" for "tcp" and "tls"."""
        import convd

        options.setdefault("timeout", TIMEOUT_SECONDS)
        if transport != "local":
            options.setdefault("token", self.token)
        return convd.connect(self.get_url(transport), **options)

    def get_url(self, transport):
        """Returns the URL for `transport`. The first use of "tls" starts HAProxy."""
        if transport != "tls":
            return {"local": self.url, "tcp": self.tcp_url}[transport]
        if not self.proxy:
            from haproxy import HAProxy

            self.proxy = HAProxy(f"127.0.0.1:{self.port} no-check").start()
        return self.proxy.url

    def make_client_env(self, transport="local"):
        """Returns the environment in which a C or Python program connects to this daemon."""
        env = {**os.environ, "CONVD_URL": self.get_url(transport)}
        env["PYTHONPATH"] = str(BUILD_DIR / "python")
        return {**env, "CONVD_TOKEN": self.token} if transport != "local" else env

    def stop(self):
        """Sends SIGTERM, and returns the daemon's exit status."""
        self.process.send_signal(signal.SIGCONT)
        self.process.terminate()
        return self.process.wait(TIMEOUT_SECONDS)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self._clean_up()
            raise

    def __exit__(self, *exception):
        """Asserts that the daemon stops cleanly, unless the test has already reaped it."""
        try:
            if self.process.returncode is None:
                status = self.stop()
                assert status == 0, f"the daemon exited with status {status}:\n{self.read_log()}"
        finally:
            self._clean_up()

    def _clean_up(self):
        if self.process:
            self.kill()
        if self.proxy:
            self.proxy.close()
        shutil.rmtree(self.directory, ignore_errors=True)
